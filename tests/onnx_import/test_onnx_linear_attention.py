"""`LinearAttention`, against onnx's reference and onnxruntime's own form of it."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_oracle import assert_same, declare, load, model, run_hilt, run_onnxruntime, run_reference, uniform

import hilt
from hilt.errors import InvalidArgumentError, UnimplementedError

RULES = ["linear", "gated", "delta", "gated_delta"]
BATCH, DEPTH, WIDTH = 2, 5, 7


def operands(rule, steps, heads, fine=True, dtype="float32"):
    """`heads` are those of the queries, the keys and the values. `fine` gates are not shared."""
    sizes = {"q": heads[0] * DEPTH, "k": heads[1] * DEPTH, "v": heads[2] * WIDTH}
    feeds = {name: uniform((BATCH, steps, size), dtype, -0.6, 0.6, name) for name, size in sizes.items()}
    feeds["past"] = uniform((BATCH, heads[2], DEPTH, WIDTH), low=-1, high=1)
    if "gated" in rule:
        feeds["decay"] = uniform((BATCH, steps, heads[2] * (DEPTH if fine else 1)), dtype, -1, 0)
    if "delta" in rule:
        feeds["beta"] = uniform((BATCH, steps, heads[2] if fine else 1), dtype, 0, 1)
    return feeds


def attention(feeds, shape=np.shape, outputs=("y", "state"), **attributes):
    names = [name if name in feeds else "" for name in ["q", "k", "v", "past", "decay", "beta"]]
    nodes = [helper.make_node("LinearAttention", names, outputs, **attributes)]
    inputs = [declare(name, x.dtype, shape(x)) for name, x in feeds.items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    if "domain" in attributes:
        return model(nodes, inputs, results, domains=[attributes["domain"]])
    return model(nodes, inputs, results, opset=29)


def any_steps(x):
    return x.shape if x.ndim == 4 else [BATCH, "steps", x.shape[2]]


def agree(oracle, feeds, **attributes):
    expected = oracle(attention(feeds, **attributes), feeds)
    for shape in np.shape, any_steps, lambda x: [None] * x.ndim, lambda x: None:
        for value, wanted in zip(
            run_hilt(attention(feeds, shape, **attributes), feeds), expected, strict=True
        ):
            assert_same(value, wanted, ulps=4)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("steps", [0, 1, 6])
@pytest.mark.parametrize("heads", [(1, 1, 1), (6, 2, 2), (2, 2, 6)], ids=str)
def test_against_the_reference(rule, steps, heads):
    counts = {
        "q_num_heads": heads[0],
        "kv_num_heads": heads[1],
        "v_num_heads": heads[2] * (heads[2] > heads[1]),
    }
    feeds = operands(rule, steps, heads)
    agree(run_reference, feeds, update_rule=rule, outputs=("y", "state", "states"), **counts)
    feeds = operands(rule, steps, heads, fine=False)
    del feeds["past"]
    agree(run_reference, feeds, update_rule=rule, scale=0.25, chunk_size=2, **counts)


@pytest.mark.parametrize("steps", [1, 6])
def test_halves_keep_a_state_of_float32(steps):
    agree(
        run_reference,
        operands("gated_delta", steps, (2, 2, 2), dtype="float16"),
        q_num_heads=2,
        kv_num_heads=2,
    )


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("heads", [(4, 2, 2), (2, 2, 4), (2, 4, 4), (4, 1, 2)], ids=str)
def test_against_onnxruntime(rule, steps, heads):
    counts = {"q_num_heads": heads[0], "kv_num_heads": heads[2]}
    agree(run_onnxruntime, operands(rule, steps, heads), domain="com.microsoft", update_rule=rule, **counts)


@pytest.mark.parametrize("rule", RULES)
def test_stepping_equals_one_long_run(rule):
    feeds = operands(rule, 12, (4, 2, 2))
    proto = attention(feeds, any_steps, update_rule=rule, q_num_heads=4, kv_num_heads=2)
    (whole, last), first = run_hilt(proto, feeds), feeds.pop("past")

    def part(start, stop):
        return {name: x[:, start:stop] for name, x in feeds.items()}

    with hilt.Session(load(proto)) as sess:
        stream = sess.stream("y", state={"past": "state"}, initial={"past": first})
        results = [stream.step(part(0, 5))]
        forks = [stream.fork() for _ in range(3)]
        results += [
            stream.step(part(start, stop)) for start, stop in [(5, 6), (6, 6), (6, 7), (7, 11), (11, 12)]
        ]
        assert_same(np.concatenate(results, 1), whole, ulps=4)
        (state,) = stream.state.values()
        assert_same(state.numpy(), last, ulps=4)
        for start, stop in (5, 6), (6, 9):
            for result in sess.step_many(dict.fromkeys(forks, part(start, stop))).values():
                assert_same(result, whole[:, start:stop], ulps=4)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("name", ["k", "v", "past", "decay", "beta"])
def test_sizes_that_disagree(name, steps):
    good = operands("gated_delta", steps, (3, 3, 3))
    for axis in range(good[name].ndim):
        feeds = good | {name: np.delete(good[name], 0, axis)}
        for shape in np.shape, lambda x: [None] * x.ndim:
            with pytest.raises(InvalidArgumentError):
                run_hilt(attention(feeds, shape, q_num_heads=3, kv_num_heads=3), feeds)


@pytest.mark.parametrize(
    ("change", "error", "word"),
    [
        ({"kv_num_heads": 0}, InvalidArgumentError, "positive"),
        ({"q_num_heads": 1}, InvalidArgumentError, "multiple"),
        ({"v_num_heads": 3}, InvalidArgumentError, "v_num_heads"),
        ({"q_num_heads": 2**62}, InvalidArgumentError, "query"),
        ({"update_rule": "delta"}, InvalidArgumentError, "decay"),
        ({"update_rule": "gated"}, InvalidArgumentError, "beta"),
        ({"update_rule": "sideways"}, UnimplementedError, "sideways"),
        ({"domain": "com.microsoft", "state_window": 2}, UnimplementedError, "state_window"),
    ],
    ids=str,
)
def test_bad_attributes(change, error, word):
    feeds = operands("gated_delta", 3, (2, 2, 2))
    with pytest.raises(error, match=word):
        run_hilt(attention(feeds, **{"q_num_heads": 2, "kv_num_heads": 2} | change), feeds)
