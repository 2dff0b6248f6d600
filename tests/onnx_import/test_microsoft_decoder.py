"""A decoder in the form that onnxruntime-genai builds: its plan, and its cache in a stream."""

import itertools
import pickle

import numpy as np
import pytest
from microsoft_oracle import DOMAIN
from onnx import TensorProto, helper
from onnx_oracle import array, declare, load, model, node, onnxruntime_session, uniform

import generate
import hilt

LAYERS, WIDTH, VOCABULARY = 3, 64, 50
STATE = {
    f"past_key_values.{layer}.{part}": f"present.{layer}.{part}"
    for layer in range(LAYERS)
    for part in ("key", "value")
}
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, (3, 200))


def decoder(dtype="float32", counted=False):
    """Four heads of 16 in two groups. If `counted`, the total length is the mask's greatest sum."""
    weights, seeds = {"one": array([1], "int64"), "axis": array(1, "int64")}, itertools.count()

    def weight(*shape, bound=0.25):
        name = f"w{(seed := next(seeds))}"
        weights[name] = uniform(shape, dtype, -bound, bound, seed)
        return name

    turns = np.outer(np.arange(256), 100.0 ** -(np.arange(8) / 8))
    weights |= {"cos": np.cos(turns).astype(dtype), "sin": np.sin(turns).astype(dtype)}
    nodes = [
        node("ReduceSum", "attention_mask one", "lengths"),
        node("Sub", "lengths one", "ends"),
        node("Cast", "ends", "last", to=TensorProto.INT32),
        node("Shape", "attention_mask", "shape"),
        node("ReduceMax", "lengths", "size", keepdims=0) if counted else node("Gather", "shape axis", "size"),
        node("Cast", "size", "total", to=TensorProto.INT32),
        node("Gather", f"{weight(VOCABULARY, WIDTH, bound=1)} input_ids", "sum0"),
        node("SimplifiedLayerNormalization", f"sum0 {weight(WIDTH, bound=2)}", "x0"),
    ]
    for i in range(LAYERS):
        pasts, presents = (list(names)[2 * i :][:2] for names in (STATE, STATE.values()))
        nodes += [
            node("MatMul", f"x{i} {weight(WIDTH, 2 * WIDTH)}", f"qkv{i}"),
            helper.make_node(
                "GroupQueryAttention",
                [f"qkv{i}", "", "", *pasts, "last", "total", "cos", "sin"],
                [f"heads{i}", *presents],
                domain=DOMAIN,
                num_heads=4,
                kv_num_heads=2,
                do_rotary=1,
            ),
            node("MatMul", f"heads{i} {weight(WIDTH, WIDTH)}", f"out{i}"),
            helper.make_node(
                "SkipSimplifiedLayerNormalization",
                [f"sum{i}", f"out{i}", weight(WIDTH, bound=2)],
                [f"x{i + 1}", "", "", f"sum{i + 1}"],
                domain=DOMAIN,
            ),
        ]
    nodes.append(node("MatMul", f"x{LAYERS} {weight(WIDTH, VOCABULARY)}", "logits"))
    inputs = [
        declare("input_ids", "int64", ["batch", "new"]),
        declare("attention_mask", "int64", ["batch", "total"]),
    ]
    inputs += [declare(name, dtype, ["batch", 2, "past", 16]) for name in STATE]
    outputs = [declare(name, dtype) for name in ["logits", *STATE.values()]]
    return model(nodes, inputs, outputs, weights, domains=[DOMAIN])


PROTO = decoder()


def empty(batch=1, room=0, dtype="float32"):
    return {name: np.zeros((batch, 2, room, 16), dtype) for name in STATE}


def feeds(seen, count, batch=1):
    mask = np.ones((batch, seen + count), np.int64)
    return {"input_ids": TOKENS[:batch, seen : seen + count], "attention_mask": mask}


def close(actual, wanted):
    tolerance = 2e-2 if wanted.dtype == np.float16 else 1e-4
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def follow(proto, caches, steps, device="cpu"):
    """Takes the `steps` in a stream and in onnxruntime, and returns the stream's session."""
    sess, oracle = hilt.Session(load(proto), device=device), onnxruntime_session(proto)
    stream = sess.stream("logits", STATE, caches)
    for step in steps:
        logits, *presents = oracle.run(None, step | caches)
        caches = dict(zip(STATE, presents, strict=True))
        close(stream.step(step), logits)
    for name, cache in caches.items():
        close(stream.state[name].numpy(), cache)
    return sess


def plain_steps(batch):
    counts = [1, 55, *[1] * 12, 9, 1]
    return [feeds(seen, count, batch) for seen, count in zip(np.cumsum([0, *counts]), counts, strict=False)]


@pytest.mark.parametrize(("dtype", "counted"), [("float32", False), ("float16", False), ("float32", True)])
def test_prompts_and_tokens_take_one_plan(dtype, counted):
    sess = follow(decoder(dtype, counted), empty(dtype=dtype), plain_steps(1))
    assert sess.stats().plans_built == 1


def padded_steps(lengths, steps):
    """Prompts that are padded on the right, and then a token for each."""
    mask = (np.arange(steps) < np.array(lengths)[:, None]).astype(np.int64)
    yield feeds(0, steps, len(lengths)) | {"attention_mask": mask}
    for seen in range(steps, steps + 4):
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
        yield feeds(seen, 1, len(lengths)) | {"attention_mask": mask}


@pytest.mark.parametrize("device", ["cpu", "wgpu"])
@pytest.mark.parametrize("lengths", [[30, 30], [30, 4, 17], [11]], ids=str)
def test_batches_that_are_padded(lengths, device):
    follow(PROTO, empty(len(lengths)), padded_steps(lengths, 30), device)


def test_a_buffer_that_is_longer_than_the_sequence():
    follow(PROTO, empty(room=90), plain_steps(1))


@pytest.mark.parametrize("seen", [5, 150])
def test_a_plan_that_appends_is_left_when_a_step_does_not(seen):
    padded = feeds(seen + 1, 1)
    padded["attention_mask"][0, :2] = 0
    for last in [padded, feeds(seen - 2, 1)]:
        sess = follow(PROTO, empty(), [feeds(0, seen), feeds(seen, 1), last])
        assert sess.stats().plans_built == 2


@pytest.mark.parametrize("seen", [None, 150])
def test_a_decoded_layer_is_seven_kernels(seen):
    given = seen and feeds(seen, 1) | empty(room=seen)
    plan = hilt.debug.explain(hilt.Session(load(PROTO)), ["logits", *STATE.values()], given)
    names = [kernel.name.split(",")[0].replace("concat", "append") for kernel in plan.kernels]
    second, third = [at for at, name in enumerate(names) if name == "attention"][1:]
    assert sorted(names[second:third]) == [
        "append",
        "append",
        "attention",
        "matmul",
        "matmul",
        "normalize",
        "rotary",
    ]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("dtype", "counted"), [("float32", False), ("float16", False), ("float32", True)])
def test_a_cache_grows_in_place_until_a_fork_goes_on_from_it(dtype, counted, batch):
    sess = hilt.Session(load(decoder(dtype, counted)))
    stream = sess.stream([], STATE, empty(batch, dtype=dtype))
    stream.step(feeds(0, 99, batch))
    stream.step(feeds(99, 1, batch))

    with sess.graph.as_default():
        name, cache = hilt.get_session_tensor(sess.live_handles()[-1].handle, dtype)

    def addresses(steps):
        held = [each.handle for each in sess.live_handles() if each.shape == (steps, batch, 2, 16)]
        return {np.asarray(sess.run(hilt.keep(cache), {name: each})).ctypes.data for each in held}

    before, fork = addresses(100), stream.fork()
    assert len(before) == len(STATE) and addresses(100) == before
    for seen in range(100, 105):
        stream.step(feeds(seen, 1, batch))
    fork.step(feeds(100, 1, batch))
    assert addresses(105) == before
    assert len(addresses(101) - before) == len(STATE)


def test_forks_and_snapshots_go_their_own_ways():
    sess, oracle = hilt.Session(load(PROTO)), onnxruntime_session(PROTO)
    trunk, prompt = generate.open_stream(sess), TOKENS[0, :70].tolist()
    generate.step(trunk, sess.graph, 0, prompt[:69])
    generate.step(trunk, sess.graph, 69, prompt[69:])
    restored = generate.open_stream(sess)
    restored.restore(pickle.loads(pickle.dumps(trunk.snapshot())))
    streams = [trunk.fork(), trunk, restored]
    for count in range(1, 4):
        for stream, tokens in zip(streams, TOKENS[:, 100 : 100 + count].tolist(), strict=True):
            whole = feeds(0, 70 + count) | {"input_ids": np.array([prompt + tokens])} | empty()
            close(
                generate.step(stream, sess.graph, 69 + count, tokens[-1:]), oracle.run(None, whole)[0][0, -1]
            )
