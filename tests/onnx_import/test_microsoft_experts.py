"""Mixtures of experts."""

import re

import numpy as np
import pytest
from microsoft_oracle import Vendor, check_lacking, check_refused, giving
from onnx_oracle import (
    MODES,
    array,
    assert_same,
    check,
    check_invalid,
    data,
    each,
    load,
    onnxruntime_session,
    uniform,
)

import hilt

EXPERTS, HIDDEN, INNER = 5, 6, 4
SWIGLU = {"activation_type": "swiglu", "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}


def operands(tokens=(2, 4), fused=1, dtype="float32", inner=INNER):
    shapes = [
        (*tokens, HIDDEN),
        (int(np.prod(tokens)), EXPERTS),
        (EXPERTS, fused * inner, HIDDEN),
        (EXPERTS, fused * inner),
        (EXPERTS, HIDDEN, inner),
        (EXPERTS, HIDDEN),
    ]
    return [uniform(shape, dtype, -1, 1, seed) for seed, shape in enumerate(shapes)]


def moe(*given, **options):
    return Vendor("MoE", *given, ulps=16, **options)


X, LOGITS, UP, UP_BIAS, DOWN, DOWN_BIAS = PLAIN = operands()
GATED = operands(fused=2)


def older(given):
    return [x.reshape(x.shape[0], x.shape[2], -1) if index in (2, 4) else x for index, x in enumerate(given)]


def cases():
    yield from (moe(*PLAIN, k=2, activation_type=name) for name in ["relu", "gelu", "silu", "identity"])
    yield from (moe(*PLAIN, k=k, normalize_routing_weights=n) for k in [1, 3, EXPERTS] for n in [0, 1])
    yield from (moe(*operands(tokens), k=2) for tokens in [(1,), (1, 1), (70,), (0,)])
    yield moe(X, LOGITS, UP, None, DOWN)
    yield moe(*GATED, k=2, swiglu_fusion=1, activation_type="swiglu")
    yield moe(*GATED, k=2, swiglu_fusion=1, **SWIGLU)
    yield moe(*operands(dtype="float16"), k=2)
    yield moe(*older(PLAIN), k=2)
    yield moe(*older(operands(fused=2, inner=HIDDEN)), k=2, swiglu_fusion=1, **SWIGLU)
    # Ties, and experts that are ruled out.
    yield moe(X, data(LOGITS.shape, "bool").astype("float32"), *PLAIN[2:], k=2)
    yield moe(X, LOGITS + array([0, -np.inf, 0, -np.inf, -np.inf]), *PLAIN[2:], k=3)


@each(cases())
def test_matches_onnxruntime(case):
    check(case)


def test_every_layout_of_swiglu_is_the_interleaved_one():
    x, logits, up, bias, *down = GATED
    options = {"k": 2, **SWIGLU}
    options["oracle"] = giving(lambda: moe(*GATED, k=2, swiglu_fusion=1, **SWIGLU).in_onnxruntime()[0])
    gate, linear = ([both[:, first::2].copy() for both in (up, bias)] for first in (0, 1))
    check(moe(x, logits, *gate, *down, *linear, **options))
    halves = (np.concatenate(pair, axis=1) for pair in zip(gate, linear, strict=True))
    check(moe(x, logits, *halves, *down, swiglu_fusion=2, **options))


def by_definition(given, activate):
    x, logits, up, up_bias, down, down_bias = (part.astype(float) for part in given)
    rows, shares = x.reshape(-1, HIDDEN), np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    mixed = [
        sum(
            share[e] * (down[e] @ activate(up[e] @ row + up_bias[e]) + down_bias[e])
            for e in share.argsort()[-2:]
        )
        for row, share in zip(rows, shares, strict=True)
    ]
    return array(mixed).reshape(x.shape)


def geglu(y):
    gate, linear = np.split(y, 2)
    return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * linear


def limited_late(y):
    gate, linear = y[::2], y[1::2]
    return np.minimum(gate / (1 + np.exp(-1.702 * gate)), 1.5) * (linear.clip(-1.5, 1.5) + 1)


@pytest.mark.parametrize(
    ("given", "activate", "options"),
    [
        (PLAIN, lambda y: y.clip(0) ** 2, {"activation_type": "relu2"}),
        (GATED, geglu, {"activation_type": "geglu", "swiglu_fusion": 2}),
        (GATED, limited_late, {"swiglu_fusion": 1, "swiglu_limit_after_activation": 1, **SWIGLU}),
    ],
    ids=["relu2", "geglu", "limited-late"],
)
def test_what_only_the_schema_defines(given, activate, options):
    check(moe(*given, k=2, oracle=giving(lambda: by_definition(given, activate)), **options))


def test_one_session_follows_the_routing():
    case = moe(*GATED, k=2, swiglu_fusion=1, **SWIGLU)
    proto, _ = case.build(18, MODES[1])
    fixed, _ = case.build(18, MODES[4])
    proto.graph.initializer.extend(fixed.graph.initializer[1:])
    del proto.graph.input[2:]
    oracle = onnxruntime_session(proto)
    with hilt.Session(load(proto)) as sess:
        for seed, tokens in enumerate([1, 1, 1, 9, 9, 40, 1, 2, 1]):
            feeds = {"x0": uniform((1, tokens, HIDDEN), low=-1, high=1, seed=seed)}
            feeds["x1"] = uniform((tokens, EXPERTS), seed=seed)
            assert_same(sess.run("y", feeds), oracle.run(None, feeds)[0], case.ulps)


def test_an_expert_that_is_not_chosen_has_no_part():
    up, logits = UP.copy(), LOGITS.copy()
    up[2], logits[:, 2] = np.nan, -9
    [y] = moe(X, logits, up, *PLAIN[3:], k=4).in_hilt()
    assert_same(y, moe(X, logits, *PLAIN[2:], k=4).in_onnxruntime()[0], 16)


@each(
    [
        moe(*PLAIN, k=0),
        moe(*PLAIN, k=EXPERTS + 1),
        moe(X[None], *PLAIN[1:]),
        moe(X, LOGITS[:-1], *PLAIN[2:]),
        moe(X, LOGITS[:, :-1].copy(), *PLAIN[2:]),
        moe(X, LOGITS, UP.transpose(0, 2, 1).copy(), *PLAIN[3:]),
        moe(X, LOGITS, UP, UP_BIAS[:, :1].copy(), DOWN),
        moe(X, LOGITS, UP, None, DOWN, DOWN_BIAS[:-1]),
        moe(*GATED),
        moe(*PLAIN, activation_type="swiglu", swiglu_fusion=1),
        moe(*PLAIN, activation_type="swiglu"),
    ]
)
def test_invalid(case):
    check_invalid(case)


def test_what_is_lacking_is_named():
    check_lacking(moe(*PLAIN, k=2, use_sparse_mixer=1), "use_sparse_mixer")
    check_lacking(moe(*PLAIN, UP, activation_type="silu"), "fc3")
    check_lacking(moe(*PLAIN, activation_type="mish"), "mish")
    check_refused(moe(*PLAIN[:4]), "input 4 is missing")


def test_each_chosen_expert_is_a_product_with_packed_weights():
    """With a constant router, the sizes are known and so can be explained."""
    logits = np.tile(array([0, 2, 0, 1, 0]), (len(LOGITS), 1))
    up, down = data((EXPERTS, 64, 32)), data((EXPERTS, 32, 64))
    proto, feeds = moe(data((len(logits), 32)), logits, up, None, down, k=2).build(18, MODES[3])
    with hilt.Session(load(proto)) as sess:
        rows = re.findall(r"reads +float32\[(\d+), \d+\], packed", str(hilt.debug.explain(sess, "y", feeds)))
    assert rows == ["8"] * 4
