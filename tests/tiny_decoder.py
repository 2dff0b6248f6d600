"""A random Llama-style decoder of one layer, decomposed as PyTorch exports one, or fused."""

import numpy as np
from onnx import numpy_helper, parser

VOCABULARY, HEADS, SIZE = 50, 2, 16
EMPTY = {f"past_key_values.0.{part}": np.zeros((1, HEADS, 0, SIZE), np.float32) for part in ("key", "value")}
STATE = {name: name.replace("past_key_values", "present") for name in EMPTY}


def _heads(name, count):
    return f"""{name}0 = MatMul (normed, w{name}) {name}1 = Reshape ({name}0, heads{count})
        {name} = Transpose <perm = [0, 2, 1, 3]> ({name}1)"""


def _turned(x):
    return f"""{x}a, {x}b = Split <axis = 3, num_outputs = 2> ({x}) {x}n = Neg ({x}b)
        {x}r = Concat <axis = -1> ({x}n, {x}a)
        {x}c = Mul ({x}, cos) {x}s = Mul ({x}r, sin) {x}t = Add ({x}c, {x}s)"""


def _repeated(part, new):
    return f"""{part} = Concat <axis = 2> (past_{part}, {new}) {part}u = Unsqueeze ({part}, two)
        {part}e = Expand ({part}u, twice) {part}s = Reshape ({part}e, merged)"""


def model():
    cache = f"float[b, {HEADS}, ?, {SIZE}]"
    proto = parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
    model (int64[b, n] input_ids, int64[b, n] position_ids, {cache} past_key, {cache} past_value)
        => (float[b, n, {VOCABULARY}] logits, {cache} key, {cache} value) {{
        x = Gather (table, input_ids)
        squares = Mul (x, x) mean = ReduceMean (squares, last) padded = Add (mean, epsilon)
        root = Sqrt (padded) inverse = Reciprocal (root) unit = Mul (x, inverse) normed = Mul (gain, unit)
        {_heads("q", 4)} {_heads("k", 2)} {_heads("v", 2)}
        rows = Unsqueeze (position_ids, middle) places = Cast <to = 1> (rows) angles = Mul (places, rates)
        cos = Cos (angles) sin = Sin (angles)
        {_turned("q")} {_turned("k")} {_repeated("key", "kt")} {_repeated("value", "v")}
        across = Transpose <perm = [0, 1, 3, 2]> (keys) scaled = Mul (across, scale)
        scores = MatMul (qt, scaled)
        length = Shape <start = 2, end = 3> (key) total = Squeeze (length) columns = Range (zero, total, one)
        seen = LessOrEqual (columns, rows) masked = Where (seen, scores, hidden) weights = Softmax (masked)
        broken = IsNaN (weights) safe = Where (broken, nothing, weights) mixed = MatMul (safe, values)
        back = Transpose <perm = [0, 2, 1, 3]> (mixed) flat = Reshape (back, joined)
        update = MatMul (flat, wo) y = Add (x, update) logits = MatMul (y, head)
    }}""")
    random, width = np.random.default_rng(0), 4 * SIZE
    shapes = {"table": (VOCABULARY, width), "gain": (width,), "head": (width, VOCABULARY), "rates": (SIZE,)}
    shapes |= {
        "wq": (width, width),
        "wk": (width, width // 2),
        "wv": (width, width // 2),
        "wo": (width, width),
    }
    constants = {name: random.standard_normal(shape, np.float32) * 0.4 for name, shape in shapes.items()}
    numbers = {"epsilon": 1e-5, "scale": 0.25, "hidden": -np.inf, "nothing": 0}
    constants |= {name: np.float32(x) for name, x in numbers.items()}
    constants |= {"last": [-1], "middle": [1, 3], "two": [2], "zero": 0, "one": 1, "twice": [1, 1, 2, 1, 1]}
    constants |= {"heads4": [0, 0, 4, SIZE], "heads2": [0, 0, 2, SIZE], "merged": [0, 4, -1, SIZE]}
    constants |= {"joined": [0, 0, width]}
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()
    )
    return _with_cache_names(proto)


def fused(dtype):
    """Another, in onnxruntime's operators: it takes no positions, and gives only the last logits."""
    # The head is large enough to be quantised on loading.
    vocabulary, width, kind = 1024, 4 * SIZE, {np.float32: "float", np.float16: "float16"}[dtype]
    cache = f"{kind}[b, {HEADS}, ?, {SIZE}]"
    proto = parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>
    model (int64[b, n] input_ids, int64[b, t] attention_mask, {cache} past_key, {cache} past_value)
        => ({kind}[b, 1, {vocabulary}] logits, {cache} key, {cache} value)
        <int64[1] one = {{1}}, int64[1] last = {{-1}}> {{
        mask = Cast <to = 6> (attention_mask) lengths = ReduceSum <keepdims = 0> (mask, one)
        step = Cast <to = 6> (one) ends = Sub (lengths, step) total = ReduceMax <keepdims = 0> (lengths)
        x = Gather (table, input_ids) packed = MatMul (x, wqkv)
        mixed, key, value = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
            (packed, "", "", past_key, past_value, ends, total, cos, sin)
        y = Add (x, mixed) final = Gather <axis = 1> (y, last) logits = MatMul (final, head)
    }}""")
    random, angles = np.random.default_rng(0), np.outer(np.arange(64), 0.5 ** np.arange(SIZE // 2))
    shapes = {"table": (vocabulary, width), "wqkv": (width, 2 * width), "head": (width, vocabulary)}
    constants = {name: random.standard_normal(shape) * 0.4 for name, shape in shapes.items()}
    constants |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    proto.graph.initializer.extend(
        numpy_helper.from_array(x.astype(dtype), name) for name, x in constants.items()
    )
    return _with_cache_names(proto)


def _with_cache_names(proto):
    names = {f"past_{part}": f"past_key_values.0.{part}" for part in ("key", "value")}
    names |= {part: f"present.0.{part}" for part in ("key", "value")}
    for node in proto.graph.node:
        node.input[:], node.output[:] = (
            [names.get(own, own) for own in end] for end in (node.input, node.output)
        )
    for info in [*proto.graph.input, *proto.graph.output]:
        info.name = names.get(info.name, info.name)
    return proto


def feeds(seen, tokens):
    return {"input_ids": np.array([tokens]), "position_ids": np.arange(seen, seen + len(tokens))[None]}
