"""Each error that a docstring lists under `Raises` is raised in the cases that it gives."""

import asyncio
import builtins
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from docstrings import DOCSTRINGS, section

import hilt
import hilt.onnxruntime as ort
from hilt import debug, nn

with hilt.Graph().as_default() as graph:
    total, x = hilt.placeholder(hilt.int32, [], "total"), hilt.placeholder(hilt.int32, [], "x")
    y, real, unset = total + 6 // x, hilt.cast(x, hilt.float32), hilt.Variable(0)
    stuck = hilt.FIFOQueue(1, hilt.int32).dequeue()
FEEDS = {total: 0, x: 1}


def session():
    return hilt.Session(graph)


def closed(make=lambda sess: sess):
    with session() as sess:
        return make(sess)


def stream(sess=None, fetch=y):
    return (sess or session()).stream(fetch, {total: y}, {total: 0})


def step_together(sess, feeds, fetch=y):
    sess.step_many({stream(sess, fetch): feeds}, timeout=0.01 if fetch is stuck else None)


def deleted():
    handle = (sess := session()).put(1)
    handle.delete()
    return handle, sess


def snapshot(dtype, shape, name):
    with hilt.Graph().as_default() as other:
        state = hilt.placeholder(dtype, shape, name)
    return hilt.Session(other).stream(state, {state: state}, {state: np.zeros(shape)}).snapshot()


def gradient(source=None, times=1, traced=False):
    with hilt.GradientTape() as tape:
        square = hilt.square(weight := hilt.Variable(1.0))
    for _ in range(times):
        ask = lambda: tape.gradient(square, weight if source is None else source)  # noqa: E731
        (hilt.function(ask) if traced else ask)()


def closed_queue():
    (queue := hilt.FIFOQueue(1, hilt.int32)).close()
    return queue


def saved():
    hilt.save_variables("saved", {"v": hilt.Variable(1)})
    return "saved"


def written(contents):
    Path("file").write_bytes(contents)
    return "file"


def traced(function):
    return hilt.function(function)()


def model(node="y = Reshape (x, shape)"):
    text = (
        f'<ir_version: 9, opset_import: ["": 18]> g (float[2] x, int64[1] shape) => (float[n] y) {{{node}}}'
    )
    return onnx.parser.parse_model(text).SerializeToString()


def ort_run(names=None, dtype=np.float32, size=2, terminate=False):
    (options := ort.RunOptions()).terminate = terminate
    ort.InferenceSession(model()).run(names, {"x": np.ones(2, dtype), "shape": np.array([size])}, options)


def with_modules(modules, call):
    with mock.patch.dict(sys.modules, modules):
        call()


def against_onnxruntime():
    feeds = {"x": [1, 2], "shape": [2]}
    debug.first_divergence(hilt.Session(hilt.load(model())), "y", feeds, "onnxruntime")


INVALID = "InvalidArgumentError"
# The end of a docstring's name, an error, and calls that must each raise it.
CASES = [
    (
        "Session.run",
        INVALID,
        lambda: session().run("nothing"),
        lambda: session().run(y),
        lambda: session().run(x, {x: 0.5}),
        lambda: session().run(x, {x: [1]}),
        lambda: session().run(y, {total: 0, x: 0}),
    ),
    ("Session.run", "FailedPreconditionError", lambda: session().run(unset)),
    ("Session.run", "DeadlineExceededError", lambda: session().run(stuck, timeout=0.01)),
    ("Session.run", "RuntimeError", lambda: closed().run(y, FEEDS)),
    (
        "Session.step_many",
        INVALID,
        lambda: session().step_many({stream(): {x: 1}}),
        lambda: step_together(session(), {}),
    ),
    ("Session.step_many", "DeadlineExceededError", lambda: step_together(session(), {x: 1}, stuck)),
    (
        "Session.step_many",
        "RuntimeError",
        lambda: (pair := closed(lambda sess: (sess, stream(sess))))[0].step_many({pair[1]: {x: 1}}),
    ),
    (
        "Session.make_callable",
        INVALID,
        lambda: session().make_callable("nothing"),
        lambda: session().make_callable(y, ["nothing"]),
    ),
    ("Session.put", INVALID, lambda: session().put(object()), lambda: session().put(1, "what?")),
    ("Session.put", "RuntimeError", lambda: closed().put(1)),
    (
        "Session.stream",
        INVALID,
        lambda: session().stream("nothing"),
        lambda: session().stream(y, {total: y}),
        lambda: session().stream(y, {total: real}, {total: 0}),
    ),
    ("Session.stream", "RuntimeError", lambda: stream(closed())),
    (
        "Stream.step",
        INVALID,
        lambda: stream().step(),
        lambda: stream().step({x: [1]}),
        lambda: stream().step(FEEDS),
    ),
    ("Stream.step", "DeadlineExceededError", lambda: stream(fetch=stuck).step({x: 1}, timeout=0.01)),
    ("Stream.step", "RuntimeError", lambda: closed(stream).step({x: 1})),
    (
        "Stream.scan",
        INVALID,
        lambda: session().stream(y).scan({x: [1], total: [1, 2]}),
        lambda: stream().scan({x: [1, 0]}),
    ),
    ("Stream.scan", "DeadlineExceededError", lambda: stream(fetch=stuck).scan({x: [1]}, timeout=0.01)),
    ("Stream.snapshot", "RuntimeError", lambda: closed(stream).snapshot()),
    ("Stream.fork", "RuntimeError", lambda: closed(stream).fork()),
    (
        "Stream.restore",
        INVALID,
        lambda: stream().restore(snapshot(hilt.int32, [], "other")),
        lambda: stream().restore(snapshot(hilt.int64, [], "total")),
        lambda: stream().restore(snapshot(hilt.int32, [2], "total")),
    ),
    ("TensorHandle.numpy", INVALID, lambda: deleted()[0].numpy()),
    ("TensorHandle.numpy", "RuntimeError", lambda: closed(lambda sess: sess.put(1)).numpy()),
    ("TensorHandle.to", INVALID, lambda: deleted()[0].to("cpu"), lambda: session().put(1).to("what?")),
    ("TensorHandle.to", "UnavailableError", lambda: session().put(1).to("cuda:99")),
    ("session.Session", "TypeError", lambda: hilt.Session("model.onnx")),
    (
        "session.Session",
        INVALID,
        lambda: hilt.Session(graph, device="what?"),
        lambda: hilt.Session(graph, threads=0),
    ),
    ("session.Session", "UnavailableError", lambda: hilt.Session(graph, device="cuda:99")),
    ("Session.run_async", INVALID, lambda: asyncio.run(session().run_async(y))),
    ("get_operation_by_name", "KeyError", lambda: graph.get_operation_by_name("nothing")),
    ("get_tensor_by_name", "KeyError", lambda: graph.get_tensor_by_name("nothing")),
    ("graph.device", INVALID, lambda: hilt.device("what?")),
    ("constant", INVALID, lambda: hilt.constant(0.5, hilt.int32), lambda: hilt.constant([1, 2], shape=[3])),
    ("convert_to_tensor", INVALID, lambda: hilt.convert_to_tensor(hilt.constant(1), hilt.float32)),
    ("from_session", "RuntimeError", lambda: hilt.Context.from_session(closed())),
    ("function", "UnimplementedError", lambda: hilt.function(abs, autograph=True)),
    ("watch", "TypeError", lambda: hilt.GradientTape().watch(np.ones(1))),
    ("gradient", "RuntimeError", lambda: gradient(times=2)),
    ("gradient", "TypeError", lambda: gradient(source=1.0), lambda: hilt.GradientTape().gradient(None, [])),
    ("gradient", "UnimplementedError", lambda: gradient(traced=True)),
    ("gradients", "RuntimeError", lambda: hilt.gradients(hilt.ones([]), hilt.ones([]))),
    ("gradients", "TypeError", lambda: hilt.gradients(real, 1.0)),
    (
        "Variable",
        INVALID,
        lambda: hilt.Variable(None),
        lambda: hilt.Variable(0.5, dtype=hilt.int32),
        lambda: hilt.Variable(1, shape=[2]),
    ),
    ("assign", INVALID, lambda: hilt.Variable(1).assign(0.5), lambda: hilt.Variable(1).assign([1, 2])),
    ("save_variables", "TypeError", lambda: hilt.save_variables("file", [1])),
    ("save_variables", "NotFoundError", lambda: hilt.save_variables("no/file", [hilt.Variable(1)])),
    ("save_variables", "FailedPreconditionError", lambda: hilt.save_variables("file", [unset], session())),
    (
        "load_variables",
        "NotFoundError",
        lambda: hilt.load_variables("nothing", [hilt.Variable(1)]),
        lambda: hilt.load_variables(saved(), {"w": hilt.Variable(1)}),
    ),
    (
        "load_variables",
        "DataLossError",
        lambda: hilt.load_variables(written(b"damaged file"), [hilt.Variable(1)]),
    ),
    (
        "load_variables",
        INVALID,
        lambda: hilt.load_variables(saved(), {"v": hilt.Variable(1.0)}),
        lambda: hilt.load_variables(saved(), {"v": hilt.Variable([1])}),
    ),
    (
        "FIFOQueue",
        INVALID,
        lambda: hilt.FIFOQueue(1, hilt.int32, [[], []]),
        lambda: hilt.FIFOQueue(1, hilt.int32, names=["a", "b"]),
    ),
    (
        "enqueue",
        INVALID,
        lambda: hilt.FIFOQueue(1, hilt.int32).enqueue(0.5),
        lambda: hilt.FIFOQueue(1, hilt.int32, [[2]]).enqueue(1),
        lambda: hilt.FIFOQueue(1, hilt.int32, names="a").enqueue({"b": 1}),
    ),
    ("enqueue", "CancelledError", lambda: closed_queue().enqueue(1)),
    ("dequeue", "OutOfRangeError", lambda: closed_queue().dequeue()),
    (
        "cond",
        "TypeError",
        lambda: hilt.cond(True, 1, 2),
        lambda: hilt.cond(1, int, int),
        lambda: hilt.cond(x > 0, int, float),
        lambda: hilt.cond(x > 0, int, lambda: [1]),
    ),
    (
        "while_loop",
        "TypeError",
        lambda: hilt.while_loop(1, 2, [0]),
        lambda: hilt.while_loop(lambda i: i < 1, lambda i: (i, i), [0]),
    ),
    (
        "while_loop",
        INVALID,
        lambda: traced(
            lambda: hilt.while_loop(lambda i: i[0] < 1, lambda i: [hilt.tile(i, [2])], [hilt.zeros([1])])
        ),
    ),
    ("placeholder", "RuntimeError", lambda: hilt.placeholder(hilt.int32)),
    ("zeros", INVALID, lambda: hilt.zeros([-1])),
    ("range", INVALID, lambda: hilt.range(0, 1, 0)),
    (
        "add",
        INVALID,
        lambda: hilt.add(hilt.constant(1), hilt.constant(1.0)),
        lambda: hilt.add([1, 2], [1, 2, 3]),
    ),
    ("reduce_sum", INVALID, lambda: hilt.reduce_sum([1], 1)),
    ("argmax", INVALID, lambda: hilt.argmax([1], 1), lambda: hilt.argmax(hilt.zeros([0]))),
    (
        "matmul",
        INVALID,
        lambda: hilt.matmul(hilt.eye(1), hilt.eye(1, dtype=hilt.int32)),
        lambda: hilt.matmul(hilt.eye(2), hilt.eye(3)),
    ),
    ("einsum", INVALID, lambda: hilt.einsum("ij->i", [1])),
    ("gather", INVALID, lambda: hilt.gather([1], 1), lambda: hilt.gather([1], -1)),
    ("where", INVALID, lambda: hilt.where([True], [1]), lambda: hilt.where([True, False], [1, 2, 3], 0)),
    ("reshape", INVALID, lambda: hilt.reshape([1], [2])),
    ("transpose", INVALID, lambda: hilt.transpose([[1]], [0, 0])),
    (
        "concat",
        INVALID,
        lambda: hilt.concat([hilt.ones([1]), hilt.range(1)], 0),
        lambda: hilt.concat([hilt.eye(1), hilt.eye(2)], 0),
    ),
    (
        "stack",
        INVALID,
        lambda: hilt.stack([hilt.ones([1]), hilt.range(1)]),
        lambda: hilt.stack([[1], [1, 2]]),
    ),
    ("split", INVALID, lambda: hilt.split([1, 2, 3], 2), lambda: hilt.split([1, 2, 3], [1, 1])),
    ("pad", INVALID, lambda: hilt.pad([1], [[-1, 0]]), lambda: hilt.pad([1, 2], [[2, 0]], "REFLECT")),
    ("softmax", INVALID, lambda: nn.softmax([1]), lambda: nn.softmax([1.0], 1)),
    (
        "conv2d",
        INVALID,
        lambda: nn.conv2d(hilt.ones([1, 1, 1, 3]), hilt.ones([1, 1, 2, 1]), 1, "SAME"),
        lambda: nn.conv2d(*[hilt.ones([1] * 4)] * 2, 1, "FULL"),
    ),
    ("top_k", INVALID, lambda: nn.top_k([1], 2)),
    (
        "sparse_softmax_cross_entropy_with_logits",
        INVALID,
        lambda: nn.sparse_softmax_cross_entropy_with_logits([1], [[0.0]]),
    ),
    ("uniform", INVALID, lambda: hilt.random.uniform([], dtype=hilt.int32)),
    ("first_nonfinite", INVALID, lambda: debug.first_nonfinite(session(), real)),
    (
        "first_divergence",
        INVALID,
        lambda: debug.first_divergence(session(), y, FEEDS, {}),
        lambda: debug.first_divergence(session(), y, FEEDS, session(), rtol=-1),
    ),
    (
        "first_divergence",
        "UnavailableError",
        lambda: with_modules({"onnxruntime": None}, against_onnxruntime),
    ),
    ("dump", INVALID, lambda: debug.dump(session(), y, {}, "file")),
    ("dump", "NotFoundError", lambda: debug.dump(session(), y, FEEDS, "no/file")),
    ("load_dump", "NotFoundError", lambda: debug.load_dump("nothing")),
    ("load_dump", "DataLossError", lambda: debug.load_dump(written(b"damaged file"))),
    (
        "explain",
        INVALID,
        lambda: debug.explain(session(), "nothing"),
        lambda: debug.explain(session(), y, {x: 0.5}),
    ),
    ("profile", INVALID, lambda: debug.profile(session(), y)),
    (
        "Stepper",
        INVALID,
        lambda: debug.Stepper(session(), "nothing"),
        lambda: debug.Stepper(session(), y, {x: 0.5}),
    ),
    ("cont", INVALID, lambda: debug.Stepper(session(), y, FEEDS).cont("nothing")),
    (
        "override_tensor",
        INVALID,
        lambda: debug.Stepper(session(), y, FEEDS).override_tensor("nothing", 1),
        lambda: debug.Stepper(session(), y, FEEDS).override_tensor(y, 0.5),
    ),
    ("install", "FailedPreconditionError", lambda: with_modules({"onnxruntime": onnx}, ort.install)),
    ("InferenceSession", "NoSuchFile", lambda: ort.InferenceSession("nothing")),
    ("InferenceSession", "InvalidProtobuf", lambda: ort.InferenceSession(written(b"damaged file"))),
    ("InferenceSession", "NotImplemented", lambda: ort.InferenceSession(model("y = MaxRoiPool (x, x)"))),
    (
        "InferenceSession",
        "ValueError",
        lambda: ort.InferenceSession(model(), providers=[1], enable_fallback=0),
    ),
    ("InferenceSession.run", "ValueError", lambda: ort.InferenceSession(model()).run(None, {})),
    (
        "InferenceSession.run",
        "InvalidArgument",
        lambda: ort_run(names=["nothing"]),
        lambda: ort_run(dtype=np.float64),
    ),
    ("InferenceSession.run", "Fail", lambda: ort_run(size=3), lambda: ort_run(terminate=True)),
]
ERRORS = vars(builtins) | vars(hilt.errors) | vars(ort.capi.onnxruntime_pybind11_state)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def test_it_is_raised(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in case[2:]:
        with pytest.raises(ERRORS[case[1]]):
            call()


def test_each_documented_error_has_a_case():
    # The errors of `hilt.ray` need a cluster, and those of `hilt.load` files; their own tests have those.
    claims = [
        (name, error)
        for name, text in DOCSTRINGS.items()
        for error in section(text, "Raises")
        if not name.startswith(("ray.", "_models.loading."))
    ]
    tried = [
        claim for claim in claims if any(claim[0].endswith(f".{c[0]}") and claim[1] == c[1] for c in CASES)
    ]
    assert tried == claims
    assert len(claims) == len(CASES)
