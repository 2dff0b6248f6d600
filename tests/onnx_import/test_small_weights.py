"""Small weights: narrowed, halves, dequantised, tied, and quantised on loading."""

import ml_dtypes
import numpy as np
import psutil
import pytest
from onnx_oracle import declare, graph, load, model, node, run_onnxruntime, run_reference, uniform

import hilt
from hilt import debug

ROWS = (1, 3, 8, 13, 33, 100, 300)


def normal(shape, dtype="float32", seed=0):
    """`float32` values that `dtype` holds exactly."""
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype).astype("f")


def product(weights, *nodes, dtype="float32"):
    nodes = nodes or [node("MatMul", "x w", "y")]
    proto = model(list(nodes), [declare("x", dtype, [None, None])], [declare("y", dtype)], weights, opset=25)
    proto.ir_version = 11
    return proto


def packed(sess, fetches, feeds):
    """The packed operand of each kernel that has one."""
    kernels = debug.explain(sess, fetches, feeds).kernels
    return [
        each.removeprefix("packed ") for kernel in kernels for each in kernel.operands if "packed" in each
    ]


def assert_near(actual, expected, tolerance=3e-6):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("held", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("shape", [(300, 131), (1100, 200), (40, 1000)])
def test_weights_are_held_in_the_least_type_that_is_exact(held, shape):
    w, bias = normal(shape, held), uniform(shape[1])
    nodes = node("MatMul", "x w", "p"), node("Add", "p b", "q"), node("Relu", "q", "y")
    with hilt.Session(load(product({"w": w, "b": bias}, *nodes))) as sess:
        for rows in ROWS:
            x = uniform((rows, shape[0]))
            assert_near(sess.run("y", {"x": x}), np.maximum(x @ w.astype("d") + bias, 0))
        assert packed(sess, "y", {"x": x}) == [f"{held}{list(shape)}"]
        np.testing.assert_array_equal(sess.run("p", {"x": np.eye(shape[0], dtype="f")}), w)


@pytest.mark.parametrize("odd", [1 + 2**-20, 65536.5, 2.0**-30 * 1.001])
def test_one_value_that_does_not_fit_keeps_all_wide(odd):
    w = np.round(normal((256, 256)) * 4)
    w[-1, -1] = odd
    with hilt.Session(load(product({"w": w}))) as sess:
        np.testing.assert_array_equal(sess.run("y", {"x": np.eye(256, dtype="f")}), w)


@pytest.mark.parametrize("held", ["bfloat16", "float16"])
def test_narrowing_keeps_what_is_not_finite_and_what_is_tiny(held):
    w, x = normal((256, 256), held), np.zeros((1, 256), "f")
    w[0, :4], x[0, 0] = (np.inf, -np.inf, np.nan, ml_dtypes.finfo(held).smallest_subnormal), 1
    with hilt.Session(load(product({"w": w}))) as sess:
        np.testing.assert_array_equal(sess.run("y", {"x": x}), w[:1])
        assert packed(sess, "y", {"x": x}) == [f"{held}[256, 256]"]


def test_layers_alike_but_for_their_encodings_share_no_kernel():
    weights = {name: normal((256, 256), name) / 16 for name in ("bfloat16", "float32", "float16")}
    nodes = (
        node("MatMul", "x bfloat16", "a"),
        node("MatMul", "a float32", "b"),
        node("MatMul", "b float16", "y"),
    )
    x = uniform((2, 256))
    with hilt.Session(load(product(weights, *nodes))) as sess:
        assert_near(sess.run("y", {"x": x}), np.linalg.multi_dot([x.astype("d"), *weights.values()]))


@pytest.mark.parametrize(("groups", "kernel"), [(1, 3), (2, 3), (1, 1)])
def test_narrowed_convolutions(groups, kernel):
    w = normal((200, 192 // groups, kernel, kernel), "bfloat16")
    conv = node("Conv", "x w", "y", group=groups, pads=[kernel // 2] * 4)
    proto = model([conv], [declare("x", shape=[1, 192, None, None])], [declare("y")], {"w": w})
    with hilt.Session(load(proto)) as sess:
        for side in (1, 3, 20):
            feeds = {"x": uniform((1, 192, side, side))}
            assert_near(sess.run("y", feeds), run_onnxruntime(proto, feeds)[0])
        assert packed(sess, "y", feeds)[0].startswith("bfloat16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("transposed", [0, 1])
def test_halves_stay_halves(dtype, transposed):
    w = normal((130, 200), dtype)
    stored = {"w": (w.T.copy() if transposed else w).astype(dtype)}
    with hilt.Session(
        load(product(stored, node("Gemm", "x w", "y", transB=transposed), dtype=dtype))
    ) as sess:
        for rows in ROWS:
            x = uniform((rows, 130), dtype)
            assert_near(
                sess.run("y", {"x": x}).astype("d"), x.astype("d") @ w, float(ml_dtypes.finfo(dtype).eps)
            )
        assert packed(sess, "y", {"x": x}) == [f"{dtype}[130, 200]"]


def dequantized(kind, scales, **attributes):
    limits, random = ml_dtypes.iinfo(kind), np.random.default_rng(0)
    values = {
        name: random.integers(limits.min, limits.max + 1, shape).astype(kind)
        for name, shape in [("q", (80, 70)), ("z", scales)]
    }
    return values | {"s": uniform(scales)}, node("DequantizeLinear", "q s z", "w", **attributes)


@pytest.mark.parametrize("kind", ["int8", "uint8", "int4", "uint4", "int2", "uint2"])
@pytest.mark.parametrize(
    ("scales", "attributes", "stays_small"),
    [
        ((), {}, True),
        ((70,), {"axis": 1}, True),
        ((3, 70), {"axis": 0, "block_size": 32}, True),
        ((5, 70), {"axis": -2, "block_size": 16}, True),
        ((80,), {"axis": 0}, False),
        ((80, 3), {"axis": 1, "block_size": 32}, False),
        ((12, 70), {"axis": 0, "block_size": 7}, False),
    ],
)
def test_dequantized_weights(kind, scales, attributes, stays_small):
    weights, decode = dequantized(kind, scales, **attributes)
    proto = product(weights, decode, node("MatMul", "x w", "y"))
    (w,) = run_reference(proto, {"x": np.eye(80, dtype="f")})
    with hilt.Session(load(proto)) as sess:
        for rows in (1, 5, 40):
            x = uniform((rows, 80))
            assert_near(sess.run("y", {"x": x}), x @ w.astype("d"))
        np.testing.assert_array_equal(sess.run("w"), w)
        assert len(debug.explain(sess, "y", {"x": x}).kernels) == 1
        assert packed(sess, "y", {"x": x}) == [
            f"{kind.removeprefix('u') if stays_small else 'float32'}[80, 70]"
        ]


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_gemm_reads_dequantized_weights_as_codes(transposed):
    weights, decode = dequantized("int8", (80 if transposed else 70,), axis=1 - transposed)
    proto = product(weights, decode, node("Gemm", "x w", "y", transB=transposed))
    feeds = {"x": uniform((2, 70 if transposed else 80))}
    with hilt.Session(load(proto)) as sess:
        assert_near(sess.run("y", feeds), run_reference(proto, feeds)[0])
        assert packed(sess, "y", feeds)[0].startswith("int8")


def test_a_loop_takes_widened_halves_as_constants():
    w, x = normal((256, 256), "float16"), normal((1, 256))
    carried = [declare("again", "bool", []), declare("a")], [declare("still", "bool", []), declare("b")]
    steps = [node("MatMul", "a w", "b"), node("Identity", "again", "still")]
    body = graph(steps, [declare("i", "int64", []), *carried[0]], carried[1])
    nodes = node("Cast", "half", "w", to=1), node("Loop", "once yes x", "y", body=body)
    source = product(
        {"half": w.astype("e"), "once": np.int64(1), "yes": np.True_}, *nodes
    ).SerializeToString()
    exact, rounded = (
        hilt.Session(hilt.load(source, weights=each)).run("y", {"x": x}) for each in (None, "int4")
    )
    assert_near(exact, x @ w.astype("d"))
    assert 0.05 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.1


def test_plans_share_a_narrowed_table():
    table, names = normal((16384, 512), "bfloat16"), [f"y{index}" for index in range(6)]
    nodes = [
        node("Gather", "table ids", "a"),
        node("Neg", "ids", "others"),
        node("Gather", "table others", "b"),
    ]
    nodes += [node("Add", "a b", name) for name in names]
    proto = model(nodes, [declare("ids", "int64", [2, 3])], list(map(declare, names)), {"table": table})
    with hilt.Session(load(proto)) as sess:
        assert "bfloat16[16384, 512]" in str(debug.explain(sess, "y0", IDS))
        before = psutil.Process().memory_info().rss
        for name in names:
            np.testing.assert_array_equal(sess.run(name, IDS), table[IDS["ids"]] + table[-IDS["ids"]])
        assert psutil.Process().memory_info().rss - before < table.nbytes


def test_other_readers_of_dequantized_weights_get_a_constant():
    weights, decode = dequantized("int8", (70,))
    proto = product(
        weights, decode, node("Transpose", "w", "t"), node("Abs", "t", "a"), node("MatMul", "x a", "y")
    )
    feeds = {"x": uniform((2, 70))}
    with hilt.Session(load(proto)) as sess:
        assert_near(sess.run("y", feeds), run_reference(proto, feeds)[0])
        assert len(debug.explain(sess, "y", feeds).kernels) == 1


def embedding(table, head, *nodes, dtype="float32"):
    nodes = [*nodes, node("Gather", "table ids", "rows"), node("MatMul", "rows head", "y")]
    ends = [declare("ids", "int64", [None, None])], [declare("y", dtype), declare("rows", dtype)]
    return model(nodes, *ends, {"table": table} | head, opset=21)


IDS = {"ids": np.array([[0, 31, 32], [-1, 999, 517]])}


@pytest.mark.parametrize(
    ("dtype", "held"), [("float32", "float32"), ("float32", "bfloat16"), ("float16", "float16")]
)
@pytest.mark.parametrize("is_copy", [False, True])
def test_a_tied_embedding_is_gathered_from_the_products_weights(dtype, held, is_copy):
    table = normal((1000, 72), held).astype(dtype)
    tie = ({"head": table.T.copy()},) if is_copy else ({}, node("Transpose", "table", "head"))
    with hilt.Session(load(embedding(table, *tie, dtype=dtype))) as sess:
        y, rows = sess.run(["y", "rows"], IDS)
        np.testing.assert_array_equal(rows, table[IDS["ids"]], strict=True)
        assert_near(y, rows.astype("d") @ table.T, 3e-6 if dtype == "float32" else 1e-3)
        assert packed(sess, "y", IDS) == [f"{held}[72, 1000]"] * 2
        with pytest.raises(hilt.errors.InvalidArgumentError, match="1000 is out of range for axis 0"):
            sess.run("y", {"ids": [[1000]]})


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_table_that_is_nearly_tied_is_not(weights):
    table = normal((1000, 72), "bfloat16")
    head = table.T.copy()
    head[-1, -1] += 1
    with hilt.Session(
        hilt.load(embedding(table, {"head": head}).SerializeToString(), weights=weights)
    ) as sess:
        np.testing.assert_array_equal(sess.run(["y", "rows"], IDS)[1], table[IDS["ids"]], strict=True)
        assert debug.explain(sess, "y", IDS).kernels[0].operands[0] == "bfloat16[1000, 72]"


@pytest.mark.parametrize(("weights", "least", "most"), [("int8", 0.002, 0.01), ("int4", 0.05, 0.1)])
class TestQuantisingOnLoading:
    def relative(self, actual, expected):
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

    @pytest.mark.parametrize("dtype", ["float32", "float16"])
    def test_the_error_is_that_of_the_format(self, weights, least, most, dtype):
        w = normal((300, 250)).astype(dtype)
        loaded = hilt.load(product({"w": w}, dtype=dtype).SerializeToString(), weights=weights)
        with hilt.Session(loaded) as sess:
            for rows in ROWS:
                x = normal((rows, 300), seed=1).astype(dtype)
                assert least < self.relative(sess.run("y", {"x": x}), x.astype("d") @ w) < most
            assert packed(sess, "y", {"x": x}) == [f"{weights} by int8[300, 250]"]
            np.testing.assert_array_equal(sess.run("w"), w)

    def test_a_tied_embedding_is_held_once(self, weights, least, most):
        table = normal((1000, 72))
        proto = embedding(table, {}, node("Transpose", "table", "head"))
        with hilt.Session(hilt.load(proto.SerializeToString(), weights=weights)) as sess:
            assert least < self.relative(sess.run(["y", "rows"], IDS)[1], table[IDS["ids"]]) < most
            assert packed(sess, "y", IDS) == [f"{weights} by int8[72, 1000]"] * 2

    def test_the_first_divergence_is_the_first_large_product(self, weights, least, most):
        nodes = node("MatMul", "x small", "a"), node("MatMul", "a w", "b"), node("Tanh", "b", "y")
        source = product({"small": normal((8, 256)), "w": normal((256, 256))}, *nodes).SerializeToString()
        with (
            hilt.Session(hilt.load(source, weights=weights)) as sess,
            hilt.Session(hilt.load(source)) as exact,
        ):
            for reference in (exact, "onnxruntime"):
                assert debug.first_divergence(sess, "y", {"x": normal((4, 8))}, reference).tensor == "b"


def test_weights_that_are_not_finite_are_not_quantised():
    w, x = normal((256, 256)), np.ones((1, 256), "f")
    w[3, 5] = np.inf
    with hilt.Session(hilt.load(product({"w": w}).SerializeToString(), weights="int8")) as sess:
        np.testing.assert_allclose(sess.run("y", {"x": x}), x @ w, atol=1e-4)


def test_other_kinds_of_weights_are_refused():
    with pytest.raises(hilt.errors.InvalidArgumentError, match='"int8" or "int4", not "fp8"'):
        hilt.load(product({"w": normal((2, 2))}).SerializeToString(), weights="fp8")
