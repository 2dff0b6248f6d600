"""What a newcomer is told after a mistake, and what `hilt.load` takes."""

import gzip
import inspect
import io
import pickle
import re
import tempfile
import textwrap
import traceback

import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors.numpy

import hilt
import hilt.compat.v1 as tf
import hilt.onnxruntime as ort
from hilt.errors import InvalidArgumentError, NotFoundError
from hilt.onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf

WEIGHTS = np.arange(8192, dtype=np.float32)
PAGE = b"<!DOCTYPE html>\n<html lang='en'><body>Not found</body></html>"


@pytest.fixture
def model():
    made = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
    total (float[n] x, float[n] sum) => (float[n] next) { scaled = Mul(x, w) next = Add(sum, scaled) }""")
    made.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    return made


@pytest.fixture
def sess(model):
    with hilt.Session(hilt.load(model)) as session:
        yield session


def check(graph):
    np.testing.assert_array_equal(hilt.Session(graph).run("next", {"x": [2], "sum": [1]}), 2 * WEIGHTS + 1)


def test_the_example_of_load_runs(capsys):
    exec(textwrap.dedent(re.search(r"```python\n(.*?) *```", inspect.getdoc(hilt.load), re.DOTALL)[1]), {})
    assert capsys.readouterr().out == "[2. 4.]\n"


def test_load_takes_protos_and_open_files(model, tmp_path):
    data = model.SerializeToString()
    check(hilt.load(model))
    check(hilt.load(io.BytesIO(data)))
    (tmp_path / "packed").write_bytes(gzip.compress(data))
    with gzip.open(tmp_path / "packed") as file:
        check(hilt.load(file))
    (tmp_path / "später").write_bytes(b"header" + data)
    with open(tmp_path / "später", "rb") as file:
        file.seek(6)
        check(hilt.load(file))
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        with pytest.raises(InvalidArgumentError, match=r"seek\(0\)"):
            hilt.load(file)
        file.seek(0)
        graph = hilt.load(file)
    check(graph)


def test_an_open_file_is_not_mistaken_for_what_has_taken_its_name(model, tmp_path):
    onnx.save(model, path := tmp_path / "model.onnx")
    with open(path, "rb") as file:
        path.unlink()
        path.write_bytes(PAGE)
        check(hilt.load(file))


def test_external_data(model, tmp_path):
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    with open(path, "rb") as file:
        check(hilt.load(file))
    check(hilt.load(onnx.load(path)))
    with pytest.raises(InvalidArgumentError, match='it is in "weights", so load the model by its path'):
        hilt.load(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_file_in_text_mode(model, tmp_path, encoding):
    onnx.save(model, path := tmp_path / "model.onnx")
    with open(path, encoding=encoding) as file, pytest.raises(TypeError, match="mode 'rb'"):
        hilt.load(file)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (PAGE, "an HTML page"),
        (b"\n\n\n" + PAGE, "an HTML page"),
        (b"\xef\xbb\xbf<HTML>", "an HTML page"),
        (gzip.compress(b"model", mtime=0), "a gzip file"),
        (b"GGUF\3\0\0\0" + bytes(16), "a GGUF file"),
        (safetensors.numpy.save({"w": WEIGHTS[:2]}), "a safetensors file"),
        (b"\x80\2\0\0\0\0\0\0{}".ljust(648), "a safetensors file"),
        (pickle.dumps({}), "a Python pickle"),
        (b'{\n  "model_type": "bert"}', "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_named(data, name, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(data)
    for source in (data, path):
        with pytest.raises(InvalidArgumentError, match=f"it is {name}"):
            hilt.load(source)
        with pytest.raises(InvalidProtobuf, match=f"it is {name}"):
            ort.InferenceSession(source)


def test_a_file_past_the_limit_is_named_too(tmp_path):
    with open(path := tmp_path / "large", "wb") as file:
        file.write(b"GGUF")
        file.truncate(3 << 30)
    with pytest.raises(InvalidArgumentError, match="a GGUF file"):
        hilt.load(path)


def test_a_folder_lists_its_onnx_files(tmp_path):
    (tmp_path / "onnx").mkdir()
    for name in ["b\x1b.onnx", "a.ONNX", "onnx/ü.onnx", "config.json"]:
        (tmp_path / name).touch()
    with pytest.raises(InvalidArgumentError) as caught:
        hilt.load(tmp_path)
    assert str(caught.value).endswith(r': "a.ONNX", "b\u{1b}.onnx", "onnx/ü.onnx"')
    for index in range(20):
        (tmp_path / f"{index}.onnx").touch()
    with pytest.raises(InvalidArgumentError, match=r", and 11 more$"):
        hilt.load(tmp_path)


def test_a_graph_def_names_other_models(model):
    with tf.Graph().as_default() as graph:
        tf.identity(tf.placeholder(tf.float32, [], "x"), "y")
    assert hilt.Session(hilt.load(graph.as_graph_def())).run("y:0", {"x:0": 3}) == 3
    data = graph.as_graph_def().SerializeToString()
    assert len(data) < 126
    saved_model = bytes([8, 1, 0x12, len(data) + 2, 0x12, len(data)]) + data
    for other, name in [(saved_model, "a SavedModel"), (model.SerializeToString(), "an ONNX model")]:
        with pytest.raises(InvalidArgumentError, match=f"it is {name}, not a GraphDef"):
            tf.GraphDef().ParseFromString(other)


REVERSED = 'wrong way round.*write {"sum": "next"}'
MISTAKES = [
    ("hilt.load(model.graph)", TypeError, "onnx.helper.make_model"),
    ("hilt.load(None)", TypeError, "an open file or an onnx.ModelProto, but got NoneType"),
    ("hilt.load(b'')", InvalidArgumentError, "it is empty"),
    ("hilt.load('https://host.invalid/model.onnx')", NotFoundError, "it is a URL"),
    ("hilt.load('~/model.onnx')", NotFoundError, "Use os.path.expanduser"),
    ("sess.run('next', {'x': [sess.put(1.0)], 'sum': [1]})", TypeError, 'feed "x".*handles to scalars'),
    ("hilt.constant([[1.0], (sess.put(1.0),)])", InvalidArgumentError, "handles to scalars"),
    ("sess.make_callable('next', 'x')", TypeError, r"must be a list.*write \['x'\]"),
    ("sess.make_callable('next', x)", TypeError, r"must be a list.*write \[<hilt.Tensor 'x'"),
    ("sess.make_callable('next', {'x': 1})", TypeError, "values are given when"),
    ("sess.make_callable('next', ['x', 'sum'])(1)", TypeError, r'each of \["x", "sum"\]'),
    ("sess.stream('next', {'next': 'sum'}, {'sum': [0]})", InvalidArgumentError, REVERSED),
    ("sess.stream('next', {'next': 'sum'}, {'next': WEIGHTS}).step({'x': [1]})", ValueError, REVERSED),
    ("sess.stream('next', {'sum': 'next'})", InvalidArgumentError, "in `initial`"),
    ("sess.stream('next', {'sum': WEIGHTS})", TypeError, "first values go in `initial`"),
    ("sess.run(None, {})", TypeError, "fetch graph.outputs"),
    ("sess.run({'x': WEIGHTS})", TypeError, "The fetches come first"),
    ("sess.run(sess.graph.outputs.values())", TypeError, "Make a list"),
    ("sess.run(hilt.constant(1))", TypeError, "is eager"),
    ("sess.run('next', np.ones((9, 9)))", TypeError, "a mapping.*but got a value of type ndarray$"),
    ("x.numpy()", AttributeError, "fetch it with Session.run"),
    ("x.nmae", AttributeError, "no attribute 'nmae'"),
    ("sess.run()", TypeError, r"^Session.run\(\) missing"),
    ("sess.close(1)", TypeError, r"^Session.close\(\)"),
    ("hilt.Session.run(1, 'next')", TypeError, "'hilt.Session'"),
    ("tf.Session(graph=sess.graph).run('next', feeds={})", TypeError, r"^Session.run\(\) got"),
    ("sess.graph.unsupported_ops(1)", TypeError, r"^Graph.unsupported_ops\(\)"),
    ("hilt.constant(1).numpy(1)", TypeError, r"^Tensor.numpy\(\)"),
    ("hilt.constant(1) + hilt.constant(1.5)", hilt.errors.InvalidTypeError, "different dtypes"),
]


@pytest.mark.parametrize(("source", "kind", "message"), MISTAKES, ids=[mistake[0] for mistake in MISTAKES])
def test_a_mistake_is_answered_in_public_names(model, sess, source, kind, message):
    with pytest.raises(kind, match=message) as caught:
        eval(source, {**globals(), "model": model, "sess": sess, "x": sess.graph.inputs["x"]})
    assert not re.search(r"Base\b|\b_[A-Za-z]", "".join(traceback.format_exception_only(caught.value)))


def test_an_inner_tensor_may_still_be_fed_the_last_input(sess):
    delay = sess.stream("next", state={"scaled": "x"}, initial={"scaled": WEIGHTS})
    steps = [delay.step({"x": np.full(8192, value), "sum": [0]})[1] for value in (5, 6, 7)]
    assert steps == [1, 5, 6]
