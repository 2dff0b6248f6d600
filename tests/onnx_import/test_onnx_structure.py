"""Loops, local functions, sequences and external data."""

import numpy as np
import onnx
import pytest
from onnx import parser
from onnx_oracle import check_model, declare, load, model, node, run_hilt
from samples import data

import hilt
from hilt.errors import InvalidArgumentError, NotFoundError, UnimplementedError


def parse(text):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "own": 3]> {text}')


def function(text):
    return f'<domain: "own", opset_import: ["": 18, "own": 3]> {text}'


LOOP = """model (int64 n, float[k] x, float limit) => (float[a] all, float[b] sums) {
    go = Constant <value = bool {1}> ()
    all, sums = Loop (n, go, x) <body = body (int64 i, bool c, float[?] v)
            => (bool on, float[?] w, float sum) {
        w = Concat <axis = 0> (v, x)
        sum = ReduceSum <keepdims = 0> (w)
        on = Less (sum, limit)
    }>
}"""


def test_a_loop_whose_value_grows_ends_by_its_count_or_its_condition():
    runs = [{"n": np.array(n), "x": np.float32([1, 2]), "limit": np.array(20, "f")} for n in (0, 3, 100)]
    check_model(parse(LOOP), *runs)


def test_a_loop_of_no_steps_stacks_items_of_the_declared_shape():
    proto = parse("""model (int64 n, float[2] x) => (float[2] y, float[m, 2] all) {
        y, all = Loop (n, "", x) <body = body (int64 i, bool c, float[2] v)
                => (bool d, float[2] w, float[2] item) { d = Identity (c) w = Add (v, v) item = Neg (v) }>
    }""")
    check_model(proto, *({"n": np.array(n), "x": np.float32([1, 2])} for n in (0, 2)))


def test_a_loop_may_change_a_rank():
    proto = parse("""model (int64 n, float[2] x) => (float[] y) {
        y = Loop (n, "", x) <body = body (int64 i, bool c, float[] v) => (bool c, float[] w) {
            zero = Constant <value = int64[1] {0}> ()
            w = Unsqueeze (v, zero)
        }>
    }""")
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    assert run_hilt(proto, {"n": 3, "x": [1, 2]})[0].tolist() == [[[[1, 2]]]]


def test_a_backward_scan_along_other_axes_within_a_loop():
    proto = parse("""model (int64 n, float[2, k] x, float[2] s) => (float[2] y, float[m, 2, k] z) {
        y, z = Loop (n, "", s) <body = outer (int64 i, bool c, float[2] v)
                => (bool d, float[2] w, float[2, k] all) {
            d = Identity (c)
            w, all = Scan (v, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1],
                body = inner (float[2] a, float[2] item) => (float[2] b, float[2] out) {
                    b = Add (a, item)
                    out = Mul (b, s)
            }>
        }>
    }""")
    check_model(proto, {"n": np.array(3), "x": data((2, 5)), "s": data([2])})


def test_functions_with_attributes_defaults_and_inputs_that_are_left_out():
    proto = parse(
        "model (float[k] x) => (float[k] y) { a = own.Outer <slope = 0.5> (x) y = own.Outer (a, x) }"
        + function(
            "Outer <slope: float = 0.25> (x, low) => (y) "
            "{ t = own.Inner <by: float = @slope> (x) y = Clip (t) }"
        )
        + function("Inner <by> (x) => (y) { y = LeakyRelu <alpha: float = @by> (x) }")
    )
    check_model(proto, {"x": data([9])})
    with hilt.Session(load(proto)) as sess:
        assert sess.run("Outer/t", {"x": [-4]}).tolist() == [-2]


@pytest.mark.parametrize(
    "body", ["y = own.F{0} (x)", "t = own.F{1} (x) y = own.F{1} (t)"], ids=["self", "doubling"]
)
def test_functions_without_end_are_refused(body):
    calls = "".join(
        function(f"F{level} (x) => (y) {{ {body.format(level, level + 1)} }}") for level in range(30)
    ) + function("F30 (x) => (y) { y = Neg (x) }")
    with pytest.raises(InvalidArgumentError, match=r"nested more|add more than"):
        load(parse("model (float x) => (float y) { y = own.F0 (x) }" + calls))


def test_one_error_lists_what_is_missing_with_domains_and_versions():
    proto = parse(
        LOOP.replace("on = Less", "on = own.Fewer").replace(
            "go = Constant <value = bool {1}> ()", "go = MaxRoiPool (n)"
        )
    )
    with pytest.raises(
        UnimplementedError,
        match=r"Fewer \(domain own, version 3\).*MaxRoiPool \(domain ai.onnx, version 18",
    ):
        run_hilt(proto, {"n": 1, "x": [1], "limit": 1})


def test_every_missing_op_within_a_function_is_listed():
    body = function("F (x) => (y) { a = own.First (x) b = Neg (a) y = own.Second (b) }")
    graph = load(parse("model (float x) => (float y) { t = own.F (x) y = own.Third (t) }" + body))
    assert [text.split()[0] for text in graph.unsupported_ops()] == ["First", "Second", "Third"]


def test_sequences_are_lists_that_never_change():
    proto = parse("""model (seq(float[?]) given, float[?] x, int64 at)
            => (seq(float[?]) a, seq(float[?]) b, float[?] c) {
        a = SequenceInsert (given, x)
        minus = Neg (x)
        longer = SequenceInsert (given, minus)
        b = SequenceErase (longer, at)
        c = ConcatFromSequence <axis = 0> (a)
    }""")
    feeds = {"given": [np.float32([1]), np.float32([2, 3])], "x": [4], "at": -3}
    a, b, c = run_hilt(proto, feeds)
    assert ([*map(list, a)], [*map(list, b)], list(c)) == ([[1], [2, 3], [4]], [[2, 3], [-4]], [1, 2, 3, 4])
    for wrong, message in [({"at": 3}, "position"), ({"given": [1.0]}, "must be arrays")]:
        with pytest.raises(InvalidArgumentError, match=message):
            run_hilt(proto, feeds | wrong)


WEIGHTS = {"w": data((3, 8192)), "b": data([1], seed=1)}


def with_external_data(folder, location="weights"):
    proto = model(
        [node("Gather", "w i", "row"), node("Add", "row b", "y")],
        [declare("i", "int64")],
        [declare("y")],
        WEIGHTS,
    )
    folder.mkdir(exist_ok=True)
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = location
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("location", ["../secret", "{}/secret", "link", "folder/secret", "."])
def test_external_data_cannot_be_outside_the_folder(tmp_path, location):
    path = with_external_data(tmp_path / "model", location.format(tmp_path))
    (tmp_path / "model" / "weights").rename(tmp_path / "secret")
    (tmp_path / "model" / "link").symlink_to("../secret")
    (tmp_path / "model" / "folder").symlink_to("..")
    with pytest.raises(InvalidArgumentError, match=r"outside the model's folder|not a regular file"):
        hilt.load(path)


def test_external_data_that_is_missing_or_short_is_named(tmp_path):
    path = with_external_data(tmp_path)
    with pytest.raises(InvalidArgumentError, match="by its path"):
        hilt.load(path.read_bytes())
    (tmp_path / "weights").write_bytes(b"short")
    with pytest.raises(InvalidArgumentError, match='"weights": it ends before'):
        hilt.load(path)
    (tmp_path / "weights").unlink()
    with pytest.raises(NotFoundError, match='"weights"'):
        hilt.load(path)


def test_nodes_may_be_in_any_order():
    proto = model([node("Neg", "t", "y"), node("Abs", "x", "t")], [declare("x")], [declare("y")])
    assert run_hilt(proto, {"x": -2}) == [-2]
