"""What users see of public names: their modules in `help()` and pickles, their results, their reprs."""

import importlib
import inspect
import pickle
import pydoc
import re
import sys
import typing
from types import ModuleType

import numpy as np
import onnx
import pytest
from test_public_api import MODULES

import hilt
import hilt.compat.v1 as tf
import hilt.onnxruntime as ort

PRIVATE_MODULE = re.compile(r"\bhilt[\w.]*\._[a-z]\w*|\b_native\.\w+")
# It would clear a terminal, start a line of its own, and turn the text round.
HOSTILE = "né\x1b[2J\n\u202e"


def exports(module):
    for name in module.__all__ if hasattr(module, "__all__") else vars(module):
        value = getattr(module, name)
        if name[0] != "_" and not isinstance(value, ModuleType):
            yield f"{module.__name__}.{name}", value
        elif name[0] != "_" and value.__name__.startswith(f"{module.__name__}."):
            yield from exports(value)


NAMES = {path: value for name in MODULES for path, value in exports(importlib.import_module(name))}
CLASSES = {value for value in NAMES.values() if isinstance(value, type)}
MEMBERS = {
    f"{kind.__module__}.{kind.__name__}.{name}": member
    for kind in CLASSES
    for name, member in inspect.getmembers(kind)
    if name[0] != "_" and (callable(member) or isinstance(member, property))
}


def test_help_shows_no_private_module():
    samples = {repr(value): value for value in made_from_a_file()}
    values = {id(value): (path, value) for path, value in (NAMES | MEMBERS | samples).items()}
    # Given a string, `help` would look for what has that name.
    pages = {
        path: pydoc.render_doc(value, renderer=pydoc.plaintext)
        for path, value in values.values()
        if not isinstance(value, str | None)
    }
    assert len(pages) > 500
    assert {path: found[0] for path, page in pages.items() if (found := PRIVATE_MODULE.search(page))} == {}


def test_the_class_of_each_object_can_be_imported_by_the_name_that_it_shows():
    for kind in map(type, made_from_a_file()):
        assert getattr(importlib.import_module(kind.__module__), kind.__name__) is kind


def test_help_shows_no_private_class_of_onnxruntimes_api():
    found = re.findall(r"\b_[A-Z]\w+", pydoc.render_doc(ort, renderer=pydoc.plaintext))
    assert set(found) & hilts_classes().keys() == set()


def test_functions_and_classes_are_pickled_by_their_public_names():
    named = [value for value in NAMES.values() if inspect.isroutine(value) or isinstance(value, type)]
    for value in named:
        assert pickle.loads(stored := pickle.dumps(value, 0)) == value
        assert not PRIVATE_MODULE.search(stored.decode()), value


def hilts_classes():
    """Every class of the package, by its name."""
    found = {}
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("hilt.") else ():
            if isinstance(value, type) and value.__module__.startswith("hilt"):
                found.setdefault(value.__name__, set()).add(value)
    return found


def test_each_class_that_a_public_call_returns_or_a_record_holds_is_public():
    annotations = [
        text for kind in CLASSES for name, text in inspect.get_annotations(kind).items() if name[0] != "_"
    ]
    for value in (NAMES | MEMBERS).values():
        function = value.fget if isinstance(value, property) else value
        annotations.append(getattr(function, "__annotations__", {}).get("return"))
    classes = hilts_classes()
    mentioned = {word for text in annotations for word in re.findall(r"\w+", str(text))}
    mentioned -= {*vars(typing)}
    assert {"Stats", "Report", "Statistics", "RemoteHandle", "TopK"} <= mentioned
    # `ListFields` gives what stands in for protobuf's own descriptors.
    assert {name for name in mentioned & classes.keys() if not classes[name] & CLASSES} == {"Field"}


def test_every_public_function_and_class_has_a_docstring():
    ours = {
        path: value for path, value in NAMES.items() if inspect.isroutine(value) or isinstance(value, type)
    }
    assert [
        path for path, value in ours.items() if value.__module__.startswith("hilt") and not value.__doc__
    ] == []


@pytest.mark.parametrize(("old", "new"), [(tf, hilt), (tf.nn, hilt.nn), (tf.math, hilt.math)])
def test_the_old_api_has_every_name_of_the_new(old, new):
    assert set(new.__all__) <= set(old.__all__)


def made_from_a_file():
    """Objects of Hilt's that come from a model whose every name is hostile."""
    make, ends = onnx.helper, [HOSTILE + end for end in "xy"]
    x, y = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [HOSTILE]) for name in ends)
    node = make.make_node("Sqrt", ends[:1], ends[1:], HOSTILE)
    model = make.make_model(
        make.make_graph([node], HOSTILE, [x], [y]), opset_imports=[make.make_opsetid("", 18)]
    )
    graph = hilt.load(model.SerializeToString())
    sess, feeds, output = hilt.Session(graph), {ends[0]: np.float32([-1])}, graph.outputs[ends[1]]
    stream, handle = sess.stream(output, {ends[0]: output}, feeds), sess.run(hilt.keep(output), feeds)
    profile, report = hilt.debug.profile(sess, output, feeds), hilt.debug.first_nonfinite(sess, output, feeds)
    stand_in = ort.InferenceSession(model.SerializeToString())
    return [
        *(graph, output, output.op, sess, stream, stream.snapshot(), handle, handle.resource_handle),
        *(sess.make_callable(output, ends[:1]), hilt.keep(ends[1]), sess.live_handles()[0], sess.stats()),
        *(
            hilt.Context.from_session(sess),
            hilt.Signature(graph.inputs, graph.outputs),
            hilt.constant(HOSTILE),
        ),
        *(profile, profile.rows[0], report, report.output, hilt.debug.Stepper(sess, output, feeds)),
        *(stand_in, *stand_in.get_inputs(), stand_in.get_modelmeta()),
    ]


def test_names_from_a_file_stay_escaped_text():
    for value in made_from_a_file():
        assert repr(value).isprintable(), ascii(value)
        assert str(value).replace("\n", "").isprintable(), ascii(str(value))
        assert " at 0x" not in repr(value)


def test_each_of_hilts_own_classes_has_a_repr():
    own = [kind for kind in CLASSES if kind.__module__ in ("hilt", "hilt.nn", "hilt.debug", "hilt.ray")]
    # Only its subclasses have instances.
    own = [*(kind for kind in own if kind is not hilt.Tensor), *hilt.Tensor.__subclasses__()]
    assert len(own) > 30
    assert [kind for kind in own if kind.__repr__ is object.__repr__] == []


def test_reprs_say_what_an_object_holds():
    with hilt.Graph().as_default() as graph:
        total, x = hilt.placeholder(hilt.int32, [2], "total"), hilt.placeholder(hilt.int32, [2], "x")
        y = hilt.add(total, x, "y")
    assert repr(graph) == "<hilt.Graph of 3 ops>"
    with hilt.Session(graph) as sess:
        stream = sess.stream(y, {total: y}, {total: [0, 0]})
        assert repr(sess) == "<hilt.Session of <hilt.Graph of 3 ops> on 'cpu'>"
        assert repr(stream) == '<hilt.Stream of ["y:0"] with state {"total:0": int32[2]}>'
        assert repr(sess.make_callable(y, [x, total])) == '<hilt callable that takes ["x:0", "total:0"]>'
        profile = hilt.debug.profile(sess, y, {x: [1, 2], total: [3, 4]})
    assert re.fullmatch(
        r"<hilt.debug.Profile of \S+ \S+ in 1 kernel, of which the slowest has \['AddV2'\]>", repr(profile)
    )
    assert repr(sess) == "<hilt.Session of <hilt.Graph of 3 ops>, closed>"
    assert repr(stream) == '<hilt.Stream of ["y:0"]: the session is closed>'
    graph.inputs, graph.outputs = dict.fromkeys("abcdefgh", x), {"y": y}
    assert repr(graph).endswith("inputs=['a', 'b', 'c', 'd', 'e', 'f', and 2 more], outputs=['y']>")
