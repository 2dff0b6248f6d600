"""Small models, as onnxruntime's quantisers and optimisers rewrite them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from onnx_oracle import array, run_hilt, run_onnxruntime, uniform
from onnxruntime_tools import SIGNED, UNSIGNED, blocks, bnb4, dynamic, saved, static, transformers

HEADS, WIDTH = 2, 32


def built(text, constants, **shapes):
    proto = parser.parse_model(text)
    for seed, (name, shape) in enumerate(shapes.items()):
        constants[name] = uniform(shape, low=-1, high=1, seed=seed) / (3 if len(shape) > 1 else 1)
    for name, value in constants.items():
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    # The quantisers tell nodes apart by their names.
    for node in proto.graph.node:
        node.name = f"{node.output[0]}_node"
    return proto


def _normed(y, x):
    return f"{y} = LayerNormalization <axis = -1, epsilon = 1e-12> ({x}, {y}_gain, {y}_shift)"


def _dense(y, x):
    return f"{y}_product = MatMul ({x}, {y}_w) {y} = Add ({y}_b, {y}_product)"


def _heads(y, order):
    return f"""{_dense(y, "x")} {y}_split = Reshape ({y}, split)
        {y}_heads = Transpose <perm = {order}> ({y}_split)"""


def transformer():
    """One layer of BERT, as PyTorch exports it."""
    text = f"""<ir_version: 9, opset_import: ["": 17]>
    bert (int64[b, n] input_ids, int64[b, n] token_type_ids, int64[b, n] attention_mask)
        => (float[b, n, {WIDTH}] y) {{
        m1 = Unsqueeze (attention_mask, second) m2 = Unsqueeze (m1, third) m3 = Cast <to = 1> (m2)
        m4 = Sub (one, m3) mask = Mul (m4, lowest)
        sizes = Shape (input_ids) length = Gather (sizes, index) end = Unsqueeze (length, first)
        places = Slice (position_ids, first, end, second, second)
        e1 = Gather (words, input_ids) e2 = Gather (kinds, token_type_ids) e3 = Gather (positions, places)
        e4 = Add (e1, e2) e5 = Add (e4, e3) {_normed("x", "e5")}
        {_heads("q", [0, 2, 1, 3])} {_heads("k", [0, 2, 3, 1])} {_heads("v", [0, 2, 1, 3])}
        s1 = MatMul (q_heads, k_heads) s2 = Div (s1, root) s3 = Add (s2, mask) s4 = Softmax <axis = -1> (s3)
        a1 = MatMul (s4, v_heads) a2 = Transpose <perm = [0, 2, 1, 3]> (a1) a3 = Reshape (a2, merged)
        {_dense("o", "a3")} r1 = Add (o, x) {_normed("h", "r1")} {_dense("up", "h")}
        g1 = Div (up, sqrt2) g2 = Erf (g1) g3 = Add (g2, one) g4 = Mul (up, g3) g5 = Mul (g4, half)
        {_dense("down", "g5")} r2 = Add (down, h) {_normed("y", "r2")}
    }}"""
    numbers = {"one": 1, "half": 0.5, "lowest": -10000, "root": 4, "sqrt2": 2**0.5}
    constants = {name: array(value) for name, value in numbers.items()}
    constants |= {"first": [0], "second": [1], "third": [2], "index": 1, "position_ids": [range(16)]}
    constants |= {"split": [0, 0, HEADS, WIDTH // HEADS], "merged": [0, 0, WIDTH]}
    shapes = {"words": (40, WIDTH), "kinds": (2, WIDTH), "positions": (16, WIDTH)}
    shapes |= {f"{name}_{part}": (WIDTH,) for name in "xhy" for part in ["gain", "shift"]}
    for name in ["q", "k", "v", "o", "up", "down"]:
        shapes |= {f"{name}_w": (WIDTH, WIDTH), f"{name}_b": (WIDTH,)}
    ids = np.random.default_rng(0).integers(0, 40, (2, 7))
    mask = np.int64(np.arange(7) < [[7], [5]])
    feeds = {"input_ids": ids, "token_type_ids": ids % 2, "attention_mask": mask}
    return built(text, constants, **shapes), feeds


def classifier():
    text = """<ir_version: 9, opset_import: ["": 17]>
    classifier (float[b, 3, 8, 8] x) => (float[b, 5] y) {
        c1 = Conv <pads = [1, 1, 1, 1]> (x, w1, b1) a1 = LeakyRelu <alpha = 0.2> (c1)
        c2 = Conv (a1, w2) gate = Sigmoid (c2) gated = Mul (a1, gate) sum = Add (gated, a1)
        both = Concat <axis = 1> (sum, gate) pooled = AveragePool <kernel_shape = [3, 3]> (both)
        means = GlobalAveragePool (pooled) rows = Flatten (means)
        dense = Gemm <transB = 1> (rows, w3, b3) scores = Tanh (dense) y = Softmax (scores)
    }"""
    shapes = {"w1": (4, 3, 3, 3), "b1": (4,), "w2": (4, 4, 1, 1), "w3": (5, 8), "b3": (5,)}
    return built(text, {}, **shapes), {"x": uniform((6, 3, 8, 8))}


def recurrent():
    text = """<ir_version: 9, opset_import: ["": 17]>
    recurrent (float[n, b, 6] x) => (float[n, 2, b, 8] y) {
        y = LSTM <hidden_size = 8, direction = "bidirectional"> (x, w, r, bias)
    }"""
    return built(text, {}, w=(2, 32, 6), r=(2, 32, 8), bias=(2, 64)), {"x": uniform((9, 3, 6))}


OPTIMISED, HALVED = transformers(HEADS, WIDTH), transformers(HEADS, WIDTH, half=True)
EXTENDED = saved("EXTENDED")
PRODUCTS = {"op_types_to_quantize": ["MatMul"], **UNSIGNED}
# A model, its tools in turn, and operators that they must have written.
VARIANTS = {
    "dynamic": (transformer, [dynamic(**SIGNED)], "MatMulInteger"),
    "dynamic-unsigned": (transformer, [dynamic(weight_type=UNSIGNED["activation_type"])], "MatMulInteger"),
    "dynamic-extended": (
        transformer,
        [dynamic(per_channel=True, **SIGNED), EXTENDED],
        "DynamicQuantizeMatMul MatMulIntegerToFloat",
    ),
    "qdq": (transformer, [static("QDQ", **PRODUCTS)], "QuantizeLinear"),
    "qoperator": (transformer, [static("QOperator", **PRODUCTS)], "QLinearMatMul"),
    "extended": (transformer, [EXTENDED], "BiasGelu FusedMatMul"),
    "optimised": (
        transformer,
        [OPTIMISED],
        "Attention BiasGelu EmbedLayerNormalization SkipLayerNormalization",
    ),
    "float16": (transformer, [HALVED], "Attention Cast"),
    "optimised-dynamic": (transformer, [OPTIMISED, dynamic(**SIGNED)], "QAttention QEmbedLayerNormalization"),
    "classifier-extended": (classifier, [EXTENDED], "FusedConv FusedGemm"),
    "classifier-qoperator": (
        classifier,
        [static("QOperator", **UNSIGNED)],
        "QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool "
        "QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax",
    ),
    "classifier-qdq-extended": (
        classifier,
        [static("QDQ", per_channel=True, **UNSIGNED), EXTENDED],
        "QGemm QLinearAdd QLinearSoftmax",
    ),
    "recurrent": (recurrent, [dynamic(**SIGNED)], "DynamicQuantizeLSTM"),
    "recurrent-per-channel": (recurrent, [dynamic(per_channel=True, **SIGNED)], "DynamicQuantizeLSTM"),
    "2-bits": (transformer, [blocks(2)], "MatMulNBits"),
    "4-bits": (transformer, [blocks(4, ("MatMul", "Gather"))], "GatherBlockQuantized MatMulNBits"),
    "8-bits": (transformer, [blocks(8)], "MatMulNBits"),
    "nf4": (transformer, [bnb4(1)], "MatMulBnb4"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_hilt_is_as_near_to_the_original_as_onnxruntime(name, tmp_path):
    build, tools, written = VARIANTS[name]
    original, feeds = build()
    onnx.save(original, path := tmp_path / "original.onnx")
    for step, tool in enumerate(tools):
        tool(path, path := tmp_path / f"{step}.onnx", feeds)
    proto = onnx.load(path)
    assert {node.op_type for node in proto.graph.node} >= set(written.split())

    [exact] = run_onnxruntime(original, feeds)
    # The optimiser may narrow the inputs.
    dtypes = {
        x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in proto.graph.input
    }
    feeds = {name: x.astype(dtypes[name]) for name, x in feeds.items()}
    ours, theirs = (
        np.linalg.norm(run(proto, feeds)[0] - exact) / np.linalg.norm(exact)
        for run in (run_hilt, run_onnxruntime)
    )
    # A value that rounds the other way moves the error a little.
    assert ours <= 1.1 * theirs + 1e-6
