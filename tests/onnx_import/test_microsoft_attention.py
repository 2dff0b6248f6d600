"""The attention operators of onnxruntime's own domain, one node at a time."""

import numpy as np
import pytest
from microsoft_oracle import Vendor, check_lacking, check_refused
from onnx import TensorProto
from onnx_oracle import INF, arg, array, assert_same, check, data, each, uniform

HALVES = ["float32", "float16"]
CACHED = ("y", "keys", "values")
ULPS = 16


def floats(*shapes, dtype="float32"):
    return [shape and uniform(shape, dtype, -1, 1, seed) for seed, shape in enumerate(shapes)]


def angles(half, dtype="float32"):
    return [f(uniform((40, half))).astype(dtype) for f in (np.cos, np.sin)]


def grouped(
    steps, past, last=None, total=None, *, new=None, packed=False, turned=0, dtype="float32", **options
):
    """Four heads of 32 in two groups. `last` is `seqlens_k`, and `turned` the rotated part of a head."""
    new = steps if new is None else new
    total = (past or 0) + new if total is None else total
    last = [total - 1] if last is None else last
    batch, cache = len(last), None if past is None else (len(last), 2, past, 32)
    parts = [(batch, steps, 256), None, None] if packed else [(batch, steps, 128), *[(batch, new, 64)] * 2]
    operands = [*floats(*parts, cache, cache, dtype=dtype), array(last, "int32"), arg(total, "int32")]
    operands += angles(turned // 2, dtype) if turned else [None, None]
    for name in ["positions", "bias", "sinks", "k_scale", "v_scale", "q_norm", "k_norm", "counts"]:
        operands.append(options.pop(name, None))
    while operands[-1] is None:
        operands.pop()
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(turned > 0), "outputs": CACHED} | options
    return Vendor("GroupQueryAttention", *operands, ulps=ULPS, **options)


# The queries, the past, `seqlens_k` and `total_sequence_length`.
STEPS = {
    "first prompt": (5, 0),
    "no past": (5, None),
    "later prompt": (3, 4),
    "tokens": (1, 6, [6, 6]),
    "padded prompts": (5, 0, [4, 1, 2]),
    "ragged tokens": (1, 6, [3, 6, 0]),
    "padded token": (1, 6, [2]),
    "first prompt in a buffer": (3, 9, [2, 1], 3),
    "later prompt in a buffer": (3, 9, [6], 7),
    "tokens in a buffer": (1, 9, [4, 2], 5),
    "told the buffer's length": (1, 9, [4, 2], 9),
}


def grouped_cases():
    for step in STEPS.values():
        yield grouped(*step)
        yield grouped(*step, packed=True, turned=32, local_window_size=2)
    for step in [STEPS[name] for name in ["later prompt", "padded prompts", "tokens in a buffer"]]:
        steps, batch, total = step[0], len(step[2]) if step[2:] else 1, step[3] if step[3:] else sum(step[:2])
        positions = np.arange(batch * steps).reshape(batch, steps) * 7 % 11 + 3
        bias, sinks = floats((batch, 1, steps, total), (4,))
        yield grouped(*step, turned=16, scale=0.4, softcap=1.5)
        yield grouped(*step, turned=16, packed=True, rotary_interleaved=1)
        yield grouped(*step, turned=32, positions=positions, rotary_interleaved=1)
        yield grouped(*step, turned=32, packed=True, dtype="float16")
        yield grouped(*step, causal=0)
        yield grouped(*step, smooth_softmax=1)
        yield grouped(*step, sinks=sinks, bias=bias, softcap=2.0)
        for shown in (1, 2):
            options = {"qk_output": shown, "outputs": (*CACHED, "scores"), "softcap": 2.0}
            yield grouped(*step, bias=uniform((1, 4, steps, total)), **options)
            yield grouped(*step, sinks=sinks, **options)
    yield grouped(40, 0, [39, 20], turned=32, packed=True, local_window_size=9)
    yield grouped(3, 4, smooth_softmax=1, local_window_size=2)
    yield grouped(1, 0, turned=32, dtype="float16")
    yield grouped(2, 0, local_window_size=0)
    yield grouped(1, 2, bias=np.full((1, 1, 1, 3), -INF, "float32"))
    yield grouped(1, 6, [4], 3)
    yield grouped(2, 2, turned=32, do_rotary=0)
    yield grouped(1, 3, [[3], [3]])
    # A layer that shares another's cache has no keys of its own.
    yield grouped(2, 5, new=0, turned=32)
    yield grouped(3, 3, new=0)
    yield grouped(1, 5, [4, 2], new=0)


@each(grouped_cases())
def test_group_query_attention(case):
    check(case)


def test_padded_chunks_agree_wherever_they_are_specified():
    last, counts = [4, 2, 3], [3, 1, 0]
    case = grouped(3, 8, last, 8, counts=array(counts, "int32"), turned=32, local_window_size=3)
    for actual, wanted, ends in zip(
        case.in_hilt(), case.in_onnxruntime(), [counts, *[np.add(last, 1)] * 2], strict=True
    ):
        assert actual.shape == wanted.shape
        for row, end in enumerate(ends):
            assert_same(actual[row, ..., :end, :], wanted[row, ..., :end, :], ULPS)


class MultiHead(Vendor):
    def __init__(self, *operands, **options):
        super().__init__("MultiHeadAttention", *operands, **{"num_heads": 2, "ulps": ULPS} | options)

    def build(self, opset, mode, results=None):
        proto, feeds = super().build(opset, mode, results)
        # onnxruntime does not infer the type of the scores.
        for scores in proto.graph.output[3:]:
            scores.type.tensor_type.elem_type = TensorProto.FLOAT
        return proto, feeds


def masks(steps, keys):
    """For a batch of two: lengths, lengths with offsets that do not count, and raw masks."""
    forms = [[keys, 2], [0, keys + 3], [2, 1, 0, 2, 3, 0, 2, 3]]
    raw = [np.abs(data(shape, "int32")) % 3 for shape in [(2, keys), (2, steps, keys)]]
    for mask in raw:
        mask[..., 0] = 1
    return [array(mask, "int32") for mask in forms + raw]


def multi_head_cases():
    shapes, cache = [(2, 3, 16), (2, 4, 16), (2, 4, 16)], (2, 2, 5, 8)
    for dtype in HALVES:
        yield MultiHead(*floats(*shapes, (48,), dtype=dtype), outputs=CACHED)
        yield MultiHead(*floats(*shapes, None, None, None, cache, cache, dtype=dtype), outputs=CACHED)
    yield MultiHead(*floats(*shapes[:2], (2, 4, 6), (38,)), scale=0.7)
    yield MultiHead(*floats(shapes[0], cache, cache, (48,)), outputs=CACHED)
    yield MultiHead(*floats((2, 1, 16), *shapes[1:]), unidirectional=1)
    yield MultiHead(*floats(*[(1, 40, 16)] * 3), unidirectional=1)
    yield MultiHead(*floats(*shapes, None, None, (2, 1, 3, 4)))
    for mask in masks(3, 9):
        rest = [mask, *floats((1, 2, 3, 9), cache, cache)]
        options = {"outputs": (*CACHED, "scores"), "mask_filter_value": -3.0}
        yield MultiHead(*floats(*shapes, None), *rest, **options)
        yield MultiHead(*floats(*shapes, (48,)), *rest, unidirectional=1, **options)
    yield MultiHead(*floats(*shapes, None), masks(3, 4)[0])


def projecting(mask=None, past=None, bias=None, *, columns=48, dtype="float32", **options):
    x, weights, added, past, bias = floats((2, 3, 10), (10, columns), (columns,), past, bias, dtype=dtype)
    return Vendor(
        "Attention", x, weights / 2, added, mask, past, bias, **{"num_heads": 2, "ulps": ULPS} | options
    )


def projecting_cases():
    both = ("y", "present")
    for dtype in HALVES:
        yield projecting(dtype=dtype, outputs=both)
        yield projecting(past=(2, 2, 2, 4, 8), dtype=dtype, outputs=both, unidirectional=1)
    yield Vendor("Attention", *floats((2, 3, 4), (4, 12)), num_heads=1, ulps=ULPS)
    yield projecting(columns=38, qkv_hidden_sizes=[16, 16, 6], scale=0.2, bias=(2, 2, 3, 3))
    yield projecting(past=(2, 2, 2, 0, 8), outputs=both, qkv_hidden_sizes=[16] * 3)
    for mask in [*masks(3, 7), array([7, 5, 2, 1], "int32"), array([[0], [1]], "int32")]:
        yield projecting(mask, (2, 2, 2, 4, 8), outputs=both, mask_filter_value=-2.0)
    yield projecting(array([[0, 0, 1], [1, 1, 0]], "int32"), unidirectional=1, mask_filter_value=-2.0)
    yield projecting(array([3, 2], "int32"))


def quantized_cases():
    x, bias, past = uniform((2, 3, 10), "uint8", 0, 128), *floats((48,), (2, 2, 2, 4, 8))
    for dtype, low in [("uint8", 0), ("int8", -60)]:
        weights, zeros = (uniform(shape, dtype, low, low + 120) for shape in [(10, 48), (48,)])
        scales = uniform((48,), low=0.002, high=0.004)
        given, options = [x, weights, bias, array(0.004)], {"num_heads": 2, "ulps": ULPS}
        yield Vendor("QAttention", *given, array(0.003), **options)
        yield Vendor(
            "QAttention", *given, array([0.003]), array([3, 2], "int32"), x[0, 0, 0], zeros[0], **options
        )
        options |= {"outputs": ("y", "present"), "unidirectional": 1}
        yield Vendor("QAttention", *given, scales, masks(3, 7)[3], x[0, 0, 0], zeros, past, **options)


def rotary(shape, positions, half=4, dtype="float32", **options):
    x, positions = uniform(shape, dtype, -1, 1), array(positions, "int64")
    return Vendor("RotaryEmbedding", x, positions, *angles(half, dtype), ulps=4, **options)


def rotary_cases():
    each_own = [[5, 0, 39], [1, 1, 7]]
    for interleaved in (0, 1):
        for shape in [(2, 3, 24), (2, 3, 3, 8)]:
            yield rotary(shape, each_own, interleaved=interleaved)
            yield rotary(shape, [6], 2, interleaved=interleaved, num_heads=3, rotary_embedding_dim=4)
        yield rotary((2, 3, 24), each_own, dtype="float16", interleaved=interleaved)
    yield rotary((2, 3, 24), 6, num_heads=3, scale=1.0)
    yield rotary((1, 45, 8), [list(range(40)) + list(range(5))], is_packed_batching=1)


@each([*multi_head_cases(), *projecting_cases(), *quantized_cases(), *rotary_cases()])
def test_other_attention(case):
    check(case)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (grouped(1, 3, [4], 4), "seqlens_k must be the last position"),
        (grouped(1, 3, [3, -1]), "seqlens_k must be the last position"),
        (grouped(2, 0, [-1]), "seqlens_k must be the last position"),
        (grouped(3, 2, [1]), "seqlens_k must be the last position"),
        (grouped(1, 3, [2**31 - 1], turned=32), "seqlens_k must be the last position"),
        (grouped(1, 3, [5], 6), "total_sequence_length must be"),
        (grouped(1, None, [2], 3), "total_sequence_length must be"),
        (grouped(1, 3, [3], 2**31 - 1), "total_sequence_length must be"),
        (grouped(3, 4, [2], 2), "total_sequence_length must be"),
        (grouped(2, 4, [3], 4, counts=array([3], "int32")), "query_seqlens"),
        (grouped(2, 2, new=1), "its steps or none"),
        (grouped(1, 40, turned=32), "out of range"),
        (grouped(1, 2, turned=48), "half as wide"),
        (grouped(1, 2, do_rotary=1), "needs cos_cache"),
        (grouped(3, 0, turned=32, positions=array([[0]], "int64")), "position_ids"),
        (grouped(2, 2, bias=uniform((1, 1, 1, 4))), "attention_bias"),
        (grouped(2, 2, sinks=uniform((2,))), "head_sink"),
        (grouped(1, 2, kv_num_heads=3), "must divide"),
        (grouped(1, 2, num_heads=0), "must be positive"),
        (grouped(1, 2, causal=0, local_window_size=2), "needs causal"),
        (MultiHead(*floats((1, 2, 4), (1, 3, 4), (1, 2, 4))), "do not agree|sizes differ"),
        (MultiHead(*floats(*[(1, 2, 4)] * 3, (8,))), "add up"),
        (MultiHead(*floats((1, 2, 4))), "both needed"),
        (projecting(array([1, 2, 3], "int32")), "the mask must be"),
        (projecting(np.ones((2, 2), "int32")), "the mask must be"),
        (projecting(columns=50), "add up"),
        (projecting(qkv_hidden_sizes=[8, 24, 16]), "qkv_hidden_sizes"),
        (rotary((1, 2, 8), [39]), "out of range"),
        (rotary((1, 2, 8), [[0, -1]]), "out of range"),
        (rotary((2, 2, 8), [[0, 1]]), "position_ids"),
        (rotary((1, 1, 2, 16), [0]), "half as wide"),
    ],
    ids=str,
)
def test_invalid_operands(case, cause):
    check_refused(case, cause)


@pytest.mark.parametrize(
    ("case", "word"),
    [
        (grouped(1, 2, sliding_window_cache=1, local_window_size=2), "sliding_window_cache"),
        (grouped(1, 2, k_quant_type="PER_TENSOR"), "k_quant_type"),
        (grouped(1, 2, k_scale=array([1])), "k_scale"),
        (grouped(1, 2, q_norm=uniform((32,)), k_norm=uniform((32,))), "q_norm_weight"),
        (grouped(1, 2, qk_output=3), "qk_output"),
        (MultiHead(*floats((1, 2, 2, 3, 4))), "packed"),
        (MultiHead(*floats(*[(1, 2, 4)] * 3, *[None] * 5), array([1], "int32")), "past_sequence_length"),
        (projecting(do_rotary=1), "do_rotary"),
        (projecting(past_present_share_buffer=1), "past_present_share_buffer"),
        (projecting(np.ones((2, 1, 3, 3), "int32")), "rank 4"),
        (rotary((1, 2, 8), [0], scale=2.0), "scale"),
    ],
    ids=str,
)
def test_what_is_lacking_is_named(case, word):
    check_lacking(case, word)
