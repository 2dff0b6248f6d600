"""`MatMulNBits`, `MatMulBnb4` and `GatherBlockQuantized`, against onnxruntime and the formula."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx_oracle import declare, load, model, run_hilt, run_onnxruntime, uniform

import hilt
from hilt import debug

MICROSOFT = "com.microsoft"


def codes(shape, bits, seed=0):
    return np.random.default_rng(seed).integers(0, 1 << bits, shape).astype(np.uint8)


def packed(values, bits):
    """Along the last axis, with the first code in the lowest bits."""
    count = 8 // bits
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % count)])
    planes = padded.reshape(*values.shape[:-1], -1, count) << (np.arange(count) * bits).astype(np.uint8)
    return planes.sum(-1).astype(np.uint8)


def one_node(op, operands, fed, dtype="float32", **attributes):
    """`operands` by name, of which None is left out and those in `fed` are inputs."""
    names = [name if value is not None else "" for name, value in operands.items()]
    given = {name: value for name, value in operands.items() if value is not None}
    proto = model(
        [helper.make_node(op, names, ["y"], domain=MICROSOFT, **attributes)],
        [declare(name, given[name].dtype, [None] * given[name].ndim) for name in fed],
        [declare("y", dtype)],
        {name: value for name, value in given.items() if name not in fed},
        opset=21,
        domains=[MICROSOFT],
    )
    proto.ir_version = 10
    return proto, {name: given[name] for name in fed}


def n_bits(x, columns, bits, block, zeros=None, *, fed="A", bias=False, groups=None, **attributes):
    """The model, its feeds, and the weights that it stands for."""
    depth, dtype = x.shape[-1], x.dtype
    blocks = -(-depth // block)
    values, scales = codes((columns, blocks, block), bits), uniform((columns, blocks), dtype, -0.1, 0.1)
    points = {
        None: np.full((columns, blocks), 1 << (bits - 1)),
        "packed": codes((columns, blocks), bits, 1),
        "float": uniform((columns, blocks), dtype, 0, 1 << bits, 1),
    }[zeros]
    operands = {
        "A": x,
        "B": packed(values, bits),
        "scales": scales,
        "zeros": {None: None, "packed": packed(points.astype(np.uint8), bits), "float": points}[zeros],
        "groups": groups,
        "bias": uniform(columns, dtype) if bias else None,
    }
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block} | attributes
    owner = np.arange(depth) // block if groups is None else groups
    weights = (values.reshape(columns, -1)[:, :depth] - points[:, owner].astype("d")) * scales[:, owner]
    return *one_node("MatMulNBits", operands, fed.split(), dtype, **attributes), weights.T


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


SIZES = [(16, 16, 3), (100, 16, 33), (200, 32, 70), (576, 64, 200), (300, 256, 40), (1100, 128, 130)]


@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_n_bit_products_are_exact_unless_the_file_allows_rounding(bits, zeros):
    for (depth, block, columns), level in itertools.product(SIZES, [0, 4]):
        proto, _, weights = n_bits(uniform((1, 1, depth)), columns, bits, block, zeros, accuracy_level=level)
        with hilt.Session(load(proto)) as sess:
            for rows in (1, 2, 7, 19, 40, 300):
                x = uniform((1, rows, depth))
                found = np.abs(sess.run("y", {"A": x}) - x @ weights).max() / np.sqrt(x**2 @ weights**2).max()
                assert 1e-4 < found < 0.025 if level else found < 3e-6, (depth, rows, level)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, None), (2, "packed"), (4, "packed"), (4, "float"), (8, "packed")]
)
@pytest.mark.parametrize("fed", ["A", "A B scales"])
def test_n_bit_products_agree_with_onnxruntime(bits, zeros, fed, dtype):
    for shape in [(80,), (5, 80), (2, 3, 80), (0, 80)]:
        proto, feeds, _ = n_bits(uniform(shape, dtype), 37, bits, 16, zeros, fed=fed, bias=True)
        (actual,), (expected,) = run_hilt(proto, feeds), run_onnxruntime(proto, feeds)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert not actual.size or error(actual, expected) < (1e-5 if dtype == "float32" else 2e-3)


@pytest.mark.parametrize("bits", [4, 8])
def test_rounded_inputs_lose_no_more_than_in_onnxruntime(bits):
    x = np.random.default_rng(0).standard_t(3, (40, 512)).astype("f")
    proto, feeds, weights = n_bits(x, 96, bits, 32, accuracy_level=4)
    ours, theirs = (np.linalg.norm(run(proto, feeds)[0] - x @ weights) for run in (run_hilt, run_onnxruntime))
    assert ours <= 1.02 * theirs


def test_rounding_keeps_rows_apart_and_hides_nothing():
    x = uniform((6, 96))
    x[0], x[1], x[2], x[3, 40], x[4, 70] = x[0] * 1e30, x[1] * 1e-30, 0, np.nan, np.inf
    proto, feeds, weights = n_bits(x, 50, 4, 32, accuracy_level=4)
    (y,) = run_hilt(proto, feeds)
    assert all(error(y[row], x[row] @ weights) < 0.015 for row in (0, 1, 5))
    assert not y[2].any() and not np.isfinite(y[3:5]).any()


def test_rounded_inputs_may_be_any_view():
    proto, _, weights = n_bits(uniform((1, 1, 64)), 40, 4, 32, accuracy_level=4)
    proto.graph.input[0].name = "x"
    proto.graph.node.insert(0, helper.make_node("Transpose", ["x"], ["A"]))
    for order, shape in [((1, 0, 2), (30, 3, 64)), ((0, 2, 1), (2, 64, 30))]:
        proto.graph.node[0].CopyFrom(helper.make_node("Transpose", ["x"], ["A"], perm=order))
        x = uniform(shape)
        assert error(run_hilt(proto, {"x": x})[0], x.transpose(order) @ weights) < 0.015


@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_group_indices(shuffled, zeros):
    groups = (np.arange(64) // 16).astype(np.int32)
    groups = np.random.default_rng(0).permutation(groups) if shuffled else groups
    proto, feeds, weights = n_bits(uniform((3, 64)), 20, 4, 16, zeros, groups=groups)
    (actual,) = run_hilt(proto, feeds)
    assert error(actual, feeds["A"] @ weights) < 1e-5
    # With these indices, onnxruntime's kernel does not take packed zero points as its schema says.
    assert zeros == "packed" or error(actual, run_onnxruntime(proto, feeds)[0]) < 1e-5


def test_empty_weights_leave_only_the_bias():
    empty = np.zeros((0, 2, 8), np.uint8)
    operands = {"A": uniform((3, 32)), "B": empty, "s": uniform(0), "z": None, "g": None, "bias": uniform(5)}
    proto, feeds = one_node("MatMulNBits", operands, ["A"], K=32, N=5, block_size=16)
    np.testing.assert_array_equal(run_hilt(proto, feeds)[0], run_onnxruntime(proto, feeds)[0])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"N": 21}, "B must have 21 by 32"),
        ({"K": 96}, "B must have 20 by 48"),
        ({"K": 60}, "60"),
        ({"bits": 8}, "B must have 20 by 64"),
        ({"block_size": 32}, "scales must have 20 by 2"),
        ({"block_size": 24}, "power of 2"),
        ({"N": 1 << 40}, "too large"),
        ({"bits": 3}, "bits = 3"),
        ({"accuracy_level": 5}, "accuracy_level"),
        ({"weight_prepacked": 1}, "weight_prepacked"),
    ],
)
def test_sizes_that_disagree_with_the_attributes_are_refused(attributes, message):
    proto, feeds, _ = n_bits(uniform((3, 64)), 20, 4, 16)
    kept = [each for each in proto.graph.node[0].attribute if each.name not in attributes]
    del proto.graph.node[0].attribute[:]
    proto.graph.node[0].attribute.extend(
        [*kept, *itertools.starmap(helper.make_attribute, attributes.items())]
    )
    with pytest.raises(hilt.errors.OpError, match=message):
        run_hilt(proto, feeds)


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(("depth", "columns", "block"), [(128, 70, 64), (48, 40, 16), (37, 11, 32)])
def test_bnb4_products_agree_with_onnxruntime(kind, depth, columns, block):
    def build(x, transposed):
        count = depth * columns
        operands = {"A": x, "B": codes(-(-count // 2), 8), "absmax": uniform(-(-count // block), low=0)}
        attributes = {"K": depth, "N": columns, "block_size": block, "quant_type": kind}
        return one_node("MatMulBnb4", operands, ["A"], transB=transposed, **attributes)

    # Without transB, onnxruntime's kernel does not follow its schema, so only its weights are taken.
    (weights,) = run_onnxruntime(*build(np.eye(depth, dtype="f"), 1))
    for rows, (transposed, matrix) in itertools.product((1, 5, 50), [(1, weights), (0, weights.T)]):
        x = uniform((rows, len(matrix)))
        assert error(run_hilt(*build(x, transposed))[0], x @ matrix) < 3e-6


def check_gather(operands, dtype, **attributes):
    operands["indices"] = np.array([[0, -1, 2], [1000, 1, -1000]])
    indices, *others = (
        one_node("GatherBlockQuantized", operands, fed, dtype, block_size=16, **attributes)
        for fed in (["indices"], ["indices", "scales"])
    )
    for proto, feeds in (indices, *others):
        np.testing.assert_array_equal(run_hilt(proto, feeds)[0], run_onnxruntime(*indices)[0], strict=True)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("outer", [(70,), (5, 3)])
def test_gathers_of_packed_bytes(bits, has_zeros, outer):
    zeros = packed(codes((*outer, 3), bits, 1), bits) if has_zeros else None
    data = packed(codes((*outer, 40), bits), bits)
    operands = {"data": data, "indices": None, "scales": uniform((*outer, 3)), "zeros": zeros}
    check_gather(operands, "float32", bits=bits, quantize_axis=len(outer))


@pytest.mark.parametrize(
    "kind", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn]
)
@pytest.mark.parametrize(("picked", "along"), [(0, 1), (1, 0), (0, 0)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_gathers_of_small_types(kind, picked, along, dtype):
    blocks = (3, 40) if along == 0 else (36, 3)
    zeros = None if "float" in kind.__name__ else codes(blocks, 4, 1).view(kind)
    operands = {
        "data": codes((36, 40), 4).view(kind),
        "indices": None,
        "scales": uniform(blocks, dtype),
        "zeros": zeros,
    }
    check_gather(operands, dtype, gather_axis=picked, quantize_axis=along)


def block_models():
    """A small model of each kind, with its feeds."""
    x, scales = uniform((3, 40)), uniform((5, 3))
    for bits, zeros, level in itertools.product([2, 4, 8], [None, "packed", "float"], [0, 4]):
        yield n_bits(x, 5, bits, 16, zeros, bias=True, accuracy_level=level)[:2]
    for depth, kind in (32, 0), (40, 1):
        operands = {"A": x[:, :depth], "B": codes(depth * 2, 8), "absmax": uniform(depth // 4)}
        yield one_node("MatMulBnb4", operands, ["A"], K=depth, N=4, block_size=16, quant_type=kind)
    for data in codes((5, 20), 8), codes((5, 40), 4).view(ml_dtypes.int4):
        operands = {"data": data, "indices": np.array([4, -2, 9]), "scales": scales}
        yield one_node("GatherBlockQuantized", operands, ["indices"], block_size=16)


def test_rounded_inputs_are_no_divergence_from_onnxruntime():
    proto, feeds, _ = n_bits(uniform((3, 256)), 200, 4, 32, accuracy_level=4)
    with hilt.Session(load(proto)) as sess:
        assert debug.first_divergence(sess, "y", feeds, "onnxruntime") is None


def test_the_stepper_rounds_as_a_run_does():
    proto, feeds, _ = n_bits(uniform((3, 256)), 200, 4, 32, accuracy_level=4)
    with hilt.Session(load(proto)) as sess:
        assert "packed int4 by int8[256, 200]" in str(debug.explain(sess, "y", feeds))
        with debug.Stepper(sess, "y", feeds) as stepper:
            np.testing.assert_array_equal(stepper.finalize(), sess.run("y", feeds))
