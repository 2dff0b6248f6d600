"""Making and running sessions, rightly and wrongly, with onnxruntime as the oracle."""

import json
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from both_modules import AFFINE, X, both_raise, model, same

import hilt
import hilt.onnxruntime as ours
from assets import fetch

ENDLESS = model(
    """(int64 n) => (float y) <float zero = {0}, bool on = {1}> {
        y = Loop<
            body = b (int64 i, bool c, float s) => (bool d, float t) { d = Identity(c) t = Cos(s) }
        >(n, on, zero)
    }"""
)


def described(sess):
    meta = sess.get_modelmeta()
    names = ["custom_metadata_map", "description", "domain", "graph_description", "graph_name"]
    names += ["producer_name", "version"]
    ends = sess.get_inputs(), sess.get_outputs(), sess.get_overridable_initializers()
    return ends, [getattr(meta, name) for name in names]


@pytest.mark.parametrize("outputs", [None, [], ["total"], ["total", "y"], ("y",), ["y", "y"]])
@pytest.mark.parametrize(
    "feeds",
    [
        {"x": X},
        {"bias": X[1], "x": X},
        {"x": X, "bias": None},
        {"x": [[1, 2], [3.5, 4]]},
        {"x": X[::-1]},
        {"x": np.asfortranarray(X)},
        {"x": X[:0]},
        {"x": X.view(np.recarray)},
    ],
)
def test_runs(outputs, feeds):
    same(lambda ort: ort.InferenceSession(AFFINE).run(outputs, feeds))


@pytest.mark.parametrize(
    ("kind", "outputs", "feeds", "cause"),
    [
        ("InvalidArgument", None, {"x": X.astype(np.int16)}, "int16"),
        ("InvalidArgument", None, {"x": X.astype(np.float64)}, "double"),
        ("InvalidArgument", None, {"x": X.astype(str)}, "string"),
        ("InvalidArgument", None, {"x": X[0]}, '"x"'),
        ("InvalidArgument", None, {"x": X.T}, '"x"'),
        ("InvalidArgument", None, {"x": X, "bias": X[0].astype(int)}, "bias"),
        ("InvalidArgument", None, {"x": X, "z": X}, "'z'"),
        ("InvalidArgument", None, {"x": X, "inner": X}, "inner"),
        ("InvalidArgument", ["inner"], {"x": X}, "inner"),
        ("Fail", None, {"x": None}, "x"),
        (ValueError, None, {"bias": X[0]}, "'x'"),
        (TypeError, "y", {"x": X}, "list"),
        (RuntimeError, None, {"x": [[1, 2], [3]]}, "'x'"),
        (RuntimeError, None, {"x": ((1.0, 2.0),)}, "tuple"),
        (RuntimeError, None, {"x": 1.0}, "float"),
        (RuntimeError, None, {"x": np.float32(1)}, "float32"),
        (AttributeError, None, [X], "list"),
    ],
)
def test_wrong_runs_fail_whether_or_not_a_right_one_came_first(kind, outputs, feeds, cause):
    def after_a_right_one(ort):
        sess = ort.InferenceSession(AFFINE)
        sess.run(None, {"x": X}), sess.run(["y"], {"x": X})
        sess.run(outputs, feeds)

    assert cause in both_raise(kind, lambda ort: ort.InferenceSession(AFFINE).run(outputs, feeds))
    assert cause in both_raise(kind, after_a_right_one)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("(string[N] x) => (string[N] y) {y = Identity(x)}", np.array(["é", ""])),
        ("(string[N] x) => (string[N] y) {y = Identity(x)}", np.array(["a", "bc"], object)),
        ("(string[N] x) => (string[N] y) {y = Identity(x)}", ["a", "bc"]),
        ("(string[N] x) => (string[N] y) {y = Identity(x)}", np.array(["a", None, np.nan, 3], object)),
        ("(float[N] x, int64[2] s) => (float[A, B] y) <int64[2] s = {1, 2}> {y = Reshape(x, s)}", X[0]),
        ("(string x) => (string y) {y = Identity(x)}", np.array("a")),
        ("(bool x) => (bool y) {y = Not(x)}", np.array(True)),
        ("(int64 x) => (int64 y) {y = Neg(x)}", np.array(3, np.longlong)),
        ("(float16[2] x) => (float16[2] y) {y = Neg(x)}", np.ones(2, np.float16)),
        ("(seq(float[N]) x) => (seq(float[N]) y) {y = Identity(x)}", [X[0], X[:, 0]]),
        ("(float[3, 2] x) => (seq(float[1, 2]) y) {y = SplitToSequence(x)}", X),
        ("(optional(float[2]) x) => (optional(float[2]) y) {y = Identity(x)}", X[0]),
        ("(optional(float[2]) x) => (optional(float[2]) y) {y = Identity(x)}", None),
        ("(optional(float[2]) x) => (bool y) {y = OptionalHasElement(x)}", ...),
        ("(float[N, 2] x) => (float[] y) {y = Transpose(x)}", X),
        ("(float[N, 2] x) => (float[?, M] y) {y = Relu(x)}", X),
        ("(float[N, 2] x) => (float[N, 7] y) {y = Relu(x)}", X),
        ("(float[N, 2] x) => (float[7] y) {y = Relu(x)}", X),
        ("(float[] x) => (float[A, 2] y) {y = Relu(x)}", X),
        ("(float[?, 2] x) => (int64[2, found] y) {y = NonZero(x)}", X),
        ("(float[N, 2] x) => (float[N, 2] x) {}", X),
    ],
)
def test_types_and_their_descriptions(text, value):
    def scenario(ort):
        sess = ort.InferenceSession(model(text))
        return described(sess), sess.run(None, {} if value is ... else {"x": value})

    same(scenario)


def test_a_tensor_is_no_sequence():
    text = "(seq(float[N]) x) => (int64 y) {y = SequenceLength(x)}"
    both_raise("InvalidArgument", lambda ort: ort.InferenceSession(model(text)).run(None, {"x": X}))


def test_what_the_file_says(tmp_path):
    proto = onnx.load_from_string(AFFINE)
    onnx.helper.set_model_props(proto, {"character": "a\nü\n", "rate": "16000"})
    proto.producer_name, proto.domain, proto.doc_string, proto.model_version = "tool", "org", "model", 7
    proto.graph.doc_string = "graph"
    onnx.save(proto, path := tmp_path / "m.onnx")
    for source in path, str(path), path.read_bytes(), AFFINE, fetch("silero_vad"):
        same(lambda ort, source=source: described(ort.InferenceSession(source)))
    same(lambda ort: ort.InferenceSession(path)._model_path)
    graph = hilt.load(path)
    assert graph.metadata == {"character": "a\nü\n", "rate": "16000"}
    assert graph.declared_shapes == {"x": ("N", 2), "bias": (2,), "y": ("N", 2), "total": ()}
    assert hilt.Graph().metadata == hilt.Graph().declared_shapes == {}


@pytest.mark.parametrize("declared", ["float[7, 2]", "float[2]", "float[N, N]", "float"])
def test_a_wrong_declaration_changes_no_result(declared):
    graph = hilt.load(model(f"(float[N, 2] x) => ({declared} y, int64[2] s) {{y = Neg(x) s = Shape(y)}}"))
    with graph.as_default():
        size = hilt.size(graph.outputs["y"])
    y, shape, count = hilt.Session(graph).run(["y", "s", size], {"x": X})
    np.testing.assert_array_equal(y, -X)
    assert (list(shape), count) == ([3, 2], 6)


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("NoSuchFile", "missing.onnx"),
        ("InvalidProtobuf", __file__),
        ("InvalidProtobuf", Path(__file__).parent),
        ("InvalidProtobuf", b"junk"),
        ("InvalidProtobuf", AFFINE[:-30]),
        ("InvalidArgument", b""),
        ("InvalidArgument", model("(float x) => (float y) {y = Abs(nowhere)}")),
        ("InvalidGraph", model("(float x) => (float y) {y = Unheard(x)}")),
        ("Fail", model("(float x) => (float y) {y = mine.Unheard(x)}")),
        ("Fail", model("(float x, int64 i) => (float y) {y = Add(x, i)}")),
        ("Fail", model("(float x) => (int64 y) {y = Abs(x)}")),
        ("Fail", model("(float[2] a, float[3] b) => (float[] y) {y = Add(a, b)}")),
        ("NotImplemented", model("(uint8[N] x) => (uint8[] y) {y = ImageDecoder(x)}")),
        (TypeError, 5),
        (TypeError, bytearray(AFFINE)),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_models_that_cannot_be_loaded(kind, source):
    both_raise(kind, lambda ort: ort.InferenceSession(source))


@pytest.mark.parametrize(
    ("kind", "call", "b"),
    [
        ("Fail", "Add(a, b)", X.T.copy()),
        ("Fail", "MatMul(a, b)", X),
        ("Fail", "Reshape(a, b)", np.array([9])),
        ("InvalidArgument", "Gemm(a, b)", X),
        ("InvalidArgument", "Gather(a, b)", np.array([9])),
        ("InvalidArgument", "Expand(a, b)", np.array([9])),
    ],
)
def test_nodes_that_fail(kind, call, b):
    text = f"(float[] a, {b.dtype.name.removesuffix('32')}[] b) => (float[] y) {{y = {call}}}"
    assert call[:3] in both_raise(
        kind, lambda ort: ort.InferenceSession(model(text)).run(None, {"a": X, "b": b})
    )


def test_a_subclass_and_its_providers():
    def scenario(ort):
        class Model(ort.InferenceSession):
            def __init__(self, source, **options):
                super().__init__(source, **options)
                self.name = self.get_inputs()[0].name

        cpu = "CPUExecutionProvider"
        sess = Model(
            AFFINE, providers=["OpenVINOExecutionProvider", (cpu, {}), cpu], disabled_optimizers=["x"]
        )
        seen = [sess.name, sess.get_providers(), sess.get_provider_options()]
        sess.disable_fallback()
        sess.set_providers([cpu], [{}])
        return seen, sess.get_providers(), sess.run(None, {"x": X})

    same(scenario)


@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": {"CPUExecutionProvider"}},
        {"providers": [5]},
        {"providers": [["CPUExecutionProvider", {}]]},
        {"providers": ["CPUExecutionProvider"], "provider_options": [{}, {}]},
        {"providers": ["CPUExecutionProvider"], "provider_options": [5]},
        {"providers": [("CPUExecutionProvider", {})], "provider_options": [{}]},
    ],
)
def test_wrong_providers(arguments):
    both_raise(ValueError, lambda ort: ort.InferenceSession(AFFINE, enable_fallback=0, **arguments))
    with pytest.warns(UserWarning, match="falling back"):
        used = ours.InferenceSession(AFFINE, **arguments).get_providers()
    assert used == onnxruntime.InferenceSession(AFFINE, **arguments).get_providers()


def test_runs_on_another_thread():
    def scenario(ort):
        options, answers = ort.SessionOptions(), queue.Queue()
        options.intra_op_num_threads = 2
        sess, seen = ort.InferenceSession(AFFINE, options), []
        for x in X, X.T.copy():
            sess.run_async(None, {"x": x}, lambda *all: answers.put((*all, threading.get_ident())), "mine")
            results, data, error, thread = answers.get(timeout=60)
            seen.append((results, data, error == "", thread == threading.get_ident()))
        return seen

    same(scenario)
    both_raise(ValueError, lambda ort: ort.InferenceSession(AFFINE).run_async(None, {}, print, None))


def test_terminate_stops_a_run_that_has_begun():
    def scenario(ort):
        sess, options = ort.InferenceSession(ENDLESS), ort.RunOptions()
        threading.Timer(0.1, setattr, [options, "terminate", True]).start()
        fail = ort.capi.onnxruntime_pybind11_state.Fail
        for turns in 2**62, 1:
            with pytest.raises(fail, match="terminate flag"):
                sess.run(None, {"n": np.array(turns)}, options)
        options.terminate = False
        return sess.run(None, {"n": np.array(2)}, options)

    same(scenario)
    both_raise(TypeError, lambda ort: ort.InferenceSession(AFFINE).run(None, {"x": X}, 5))


def test_profiles(tmp_path):
    def scenario(ort):
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / ort.__name__)
        sess, off = ort.InferenceSession(AFFINE, options), ort.InferenceSession(AFFINE)
        results = [sess.run(None, {"x": X}) for _ in range(3)]
        path = sess.end_profiling()
        events = json.loads(Path(path).read_text())
        kernels = [event for event in events if event["name"].endswith("_kernel_time")]
        return (
            results,
            path.startswith(options.profile_file_prefix),
            [event["cat"] for event in events if event["name"] in ("model_run", "session_initialization")],
            {op for event in kernels for op in event["args"]["op_name"].split("+")},
            {(event["cat"], event["ph"], type(event["dur"]), event["args"]["provider"]) for event in kernels},
            (sess.end_profiling(), off.end_profiling(), off.get_profiling_start_time_ns()),
        )

    same(scenario)


def test_the_first_run_finds_its_plan():
    sess = ours.InferenceSession(AFFINE)
    assert sess.hilt_session.stats().plans_built == 1
    sess.run(None, {"x": X}), sess.run(["total", "y"], {"x": X[:1]}), sess.run(["y"], {"x": X})
    assert sess.hilt_session.stats().plans_built == 1


@pytest.mark.parametrize("size", [0, 1, 3])
@pytest.mark.parametrize("flag", [False, True])
def test_a_plan_that_was_made_ahead_serves_only_the_runs_that_it_suits(size, flag):
    source = model(
        """(float[N, 2] x, float[N] z, bool flag) => (float[] y, float[] r, float[N] w) {
            y = If<
                then_branch = a () => (float[] t) {t = Neg(x)},
                else_branch = b () => (float[] e) {e = Transpose(x)}
            >(flag)
            shape = Shape(x)
            r = Reshape(x, shape)
            w = Neg(z)
        }"""
    )
    feeds = {"x": X[:size], "z": X[0], "flag": np.array(flag)}
    same(lambda ort: ort.InferenceSession(source).run(None, feeds))


def test_speech_detection_with_arrays_for_its_state():
    sessions = [ort.InferenceSession(fetch("silero_vad")) for ort in (onnxruntime, ours)]
    states = [np.zeros((2, 1, 128), np.float32)] * 2
    for frame in np.random.default_rng(0).standard_normal((20, 1, 576), np.float32) / 9:
        feeds = {"input": frame, "sr": np.array(16000)}
        results = [
            sess.run(None, {**feeds, "state": state}) for sess, state in zip(sessions, states, strict=True)
        ]
        states = [state for _, state in results]
        np.testing.assert_allclose(results[1][0], results[0][0], atol=1e-5, strict=True)
    np.testing.assert_allclose(*states, atol=1e-4, strict=True)


@pytest.mark.parametrize("labels", ['classlabels_strings = ["a", "é"]', "classlabels_int64s = [4, 7]"])
def test_maps(labels):
    key, keys = ("string", ["a", "é"]) if "strings" in labels else ("int64", [4, 7])
    vocabulary = labels.replace("classlabels_strings", "string_vocabulary").replace(
        "classlabels_int64s", "int64_vocabulary"
    )
    source = model(
        f"""(map({key}, float) x) => (seq(map({key}, float)) y) {{
            row = ai.onnx.ml.DictVectorizer<{vocabulary}>(x)
            y = ai.onnx.ml.ZipMap<{labels}>(row)
        }}"""
    )

    def scenario(ort):
        sess = ort.InferenceSession(source)
        return described(sess), sess.run(None, {"x": {keys[1]: 0.5}})

    same(scenario)


def test_outputs_may_be_named_by_an_iterator():
    same(lambda ort: [ort.InferenceSession(AFFINE).run(map(str, ["total"]), {"x": X}) for _ in range(2)])


def test_a_description_is_the_callers_own():
    sess = ours.InferenceSession(AFFINE)
    sess.get_outputs().reverse()
    names = [output.name for output in sess.get_outputs()]
    assert dict(zip(names, sess.run(None, {"x": X}), strict=True))["total"].shape == ()


def test_only_the_path_to_the_outputs_runs_if_that_is_asked():
    source = model("(float[N, 2] x, int64[1] i) => (float[N, 2] y, float[] z) {y = Neg(x) z = Gather(x, i)}")
    feeds, options = {"x": X, "i": np.array([9])}, ours.RunOptions()
    both_raise("InvalidArgument", lambda ort: ort.InferenceSession(source).run(["y"], feeds))
    options.only_execute_path_to_fetches = True
    np.testing.assert_array_equal(ours.InferenceSession(source).run(["y"], feeds, options), [-X])
