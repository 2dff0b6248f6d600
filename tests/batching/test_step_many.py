"""`Session.step_many`: its arguments, results and errors, and what it shares between streams."""

import itertools
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from batch_checks import assert_close, assert_equal, stacking, state_of
from samples import data

import hilt
from hilt.errors import InvalidArgumentError

WEIGHTS, TABLE = data((4, 4)), data((5, 4), seed=1)
ZEROS = np.zeros((1, 4), np.float32)


@pytest.fixture
def model(sess):
    """Each step adds `gain * x @ WEIGHTS + TABLE[index]` to `total`, and appends that to `past`."""
    total, x = (hilt.placeholder(hilt.float32, [1, 4], name) for name in ("total", "x"))
    past, gain = hilt.placeholder(hilt.float32, [None, 4], "past"), hilt.placeholder(hilt.float32, [], "gain")
    row = hilt.gather(TABLE, hilt.placeholder(hilt.int32, [], "index"))
    new = hilt.add(total, gain * x @ WEIGHTS + row, name="next_total")
    hilt.concat([past, new], 0, name="next_past")


STATE = {"total:0": "next_total:0", "past:0": "next_past:0"}


def start(sess, fetches="next_total:0", gain=1):
    return sess.stream(fetches, STATE, {"total:0": ZEROS, "past:0": ZEROS[:0], "gain:0": gain})


def feeds(seed):
    return {"x:0": data((1, 4), seed=seed), "index:0": seed % 5}


def gained(seed, gain=1):
    return gain * data((1, 4), seed=seed) @ WEIGHTS + TABLE[seed % 5]


def call(streams):
    return {stream: feeds(seed) for seed, stream in enumerate(streams)}


@pytest.fixture
def streams(sess, model):
    return [start(sess) for _ in range(5)]


def test_results_come_in_the_order_given(sess, streams):
    totals = dict.fromkeys(streams, ZEROS)
    for order in [0, 1, 2, 3, 4], [4, 2, 0], [3], [1, 4, 3, 0, 2]:
        chosen = [streams[place] for place in order]
        results = sess.step_many(call(chosen))
        assert list(results) == chosen
        totals |= {stream: totals[stream] + gained(seed) for seed, stream in enumerate(chosen)}
        assert_equal(results, {stream: totals[stream] for stream in chosen})
        assert_equal([state_of(stream)["total:0"] for stream in streams], totals.values())


def test_forks_and_streams_made_apart_batch_and_keep_their_own_unchanging_feeds(sess, model):
    first = start(sess, gain=2)
    for other, gain in (first.fork(), 2), (start(sess, gain=2), 2), (start(sess, gain=-3), -3):
        first.reset()
        with stacking(sess):
            assert_equal(sess.step_many(call([first, other])).values(), [gained(0, 2), gained(1, gain)])


def test_a_step_alone_is_not_counted_as_batched(sess, streams):
    streams[0].step(feeds(0))
    sess.step_many(call(streams[:1]))
    assert sess.stats().batched_steps == 0


def test_the_order_and_spelling_of_keys_do_not_keep_streams_apart(sess, model):
    def reversed_tensors(entries):
        return {sess.graph.get_tensor_by_name(name): entries[name] for name in reversed(entries)}

    initial = {"total:0": ZEROS, "past:0": ZEROS[:0], "gain:0": 1}
    fetch = sess.graph.get_tensor_by_name("next_total:0")
    first, second = start(sess), sess.stream(fetch, reversed_tensors(STATE), reversed_tensors(initial))
    for given in (
        {first: feeds(0), second: feeds(1)},
        {first: feeds(0), start(sess): reversed_tensors(feeds(1))},
    ):
        first.reset()
        with stacking(sess):
            assert_equal(sess.step_many(given).values(), [gained(0), gained(1)])
        for seed, stream in enumerate(given):
            assert_equal(state_of(stream), {"total:0": gained(seed), "past:0": gained(seed)})


def test_each_stream_gets_its_own_fetches_in_their_structure(sess, model):
    kinds = ["next_total:0", {"old": "total:0", "new": ("next_past:0",)}, [hilt.keep("next_total:0")], []]
    with stacking(sess):
        results = list(sess.step_many(call([start(sess, kind) for kind in kinds * 2])).values())
    for seed in 0, 4:
        plain, nested, [kept], nothing = results[seed : seed + 4]
        assert (type(nested["new"]), type(kept), nothing) == (tuple, hilt.TensorHandle, [])
        expected = [gained(seed), ZEROS, gained(seed + 1), gained(seed + 2)]
        assert_equal([plain, nested["old"], *nested["new"], kept.numpy()], expected)


def test_streams_may_feed_different_tensors(sess):
    x = hilt.placeholder(hilt.float32, [1, 4])
    inner = x @ WEIGHTS
    first = sess.stream(inner @ WEIGHTS)
    values = [data((1, 4), seed=seed) for seed in range(4)]
    given = {first.fork(): {key: value} for key, value in zip([x, inner] * 2, values, strict=True)}
    expected = [value @ w for value, w in zip(values, [WEIGHTS @ WEIGHTS, WEIGHTS] * 2, strict=True)]
    with stacking(sess):
        assert_equal(sess.step_many(given).values(), expected)


def test_streams_may_need_different_guards_and_ranks(sess):
    x, axis = hilt.placeholder(hilt.float32), hilt.placeholder(hilt.int32, [])
    first = sess.stream(hilt.reduce_sum(x @ WEIGHTS, axis))
    # These are more than the plans that may have guards.
    kinds = [
        (shape, a) for shape in [(3, 4), (2, 3, 4), (2, 1, 3, 4)] for a in range(-len(shape), len(shape))
    ]
    given = [{x: data(shape, seed=seed), axis: a} for seed, (shape, a) in enumerate(kinds * 2)]
    for _ in range(2):
        with stacking(sess):
            results = sess.step_many({first.fork(): own for own in given})
        assert_equal(results.values(), [(own[x] @ WEIGHTS).sum(own[axis]) for own in given])


def test_streams_need_no_feeds(sess):
    x = hilt.placeholder(hilt.float32, [1, 4])
    y, firsts = x @ WEIGHTS, [data((1, 4), seed=seed) for seed in range(3)]
    given = {sess.stream(y, {x: y}, {x: first}): {} for first in firsts}
    with stacking(sess):
        sess.step_many(given)
    assert_equal(sess.step_many(given).values(), [first @ WEIGHTS @ WEIGHTS for first in firsts])


def test_no_streams_give_no_results(sess):
    assert sess.step_many({}) == {}


@pytest.mark.parametrize("key", [None, "next_total:0", 3])
def test_what_is_no_stream_is_refused(sess, streams, key):
    with pytest.raises(TypeError, match=r"(?i)stream"):
        sess.step_many(call([streams[0], key]))
    assert len(state_of(streams[0])["past:0"]) == 0


def test_what_is_no_mapping_is_refused(sess, streams):
    for wrong in streams, streams[0], None:
        with pytest.raises(TypeError):
            sess.step_many(wrong)


def test_a_stream_of_another_session_is_refused(sess, alone, streams):
    foreign = start(alone)
    for chosen in [streams[0], foreign], [foreign]:
        with pytest.raises(InvalidArgumentError, match="session"):
            sess.step_many(call(chosen))
    assert [len(state_of(stream)["past:0"]) for stream in (streams[0], foreign)] == [0, 0]


def test_a_closed_session_is_refused(sess, streams):
    sess.close()
    with pytest.raises(RuntimeError, match="closed"):
        sess.step_many(call(streams))


FAULTS = {
    "out_of_range": feeds(0) | {"index:0": 5},
    "inexact": feeds(0) | {"index:0": 0.5},
    "shape": feeds(0) | {"x:0": TABLE},
    "missing": {"index:0": 0},
    "misspelt": feeds(0) | {"idnex:0": 0},
    "state_input": feeds(0) | {"total:0": ZEROS},
    "initial_entry": feeds(0) | {"gain:0": 1},
}


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_an_error_names_its_stream_and_moves_none(sess, model, fault, place):
    # The streams that have other fetches run apart from the one that fails.
    streams = [start(sess, fetch) for fetch in ["next_total:0", hilt.keep("next_past:0")] * 3]
    sess.step_many(call(streams))
    before, held = [state_of(stream) for stream in streams], sess.stats().live_handles
    with pytest.raises(InvalidArgumentError) as lone:
        streams[place].step(fault)
    with pytest.raises(InvalidArgumentError) as caught:
        sess.step_many(call(streams) | {streams[place]: fault})
    assert (lone.value.stream, caught.value.stream) == (None, streams[place])
    assert type(caught.value) is type(lone.value)
    assert str(caught.value) == f"stream {place + 1} of 6: {lone.value}"
    assert sess.stats().live_handles == held
    for stream, state in zip(streams, before, strict=True):
        assert_equal(state_of(stream), state)
    sess.step_many(call(streams[::-1]))
    for seed, stream in enumerate(streams):
        assert_equal([state_of(stream)["past:0"]], [np.cumsum([*gained(seed), *gained(5 - seed)], 0)])


def test_the_number_of_streams_builds_no_plan(sess, model):
    streams = [start(sess) for _ in range(130)]
    for count in 1, 2:
        sess.step_many(call(streams[:count]))
    built = sess.stats().plans_built
    for count in [*range(1, 20), 130, 64, 65, 1, 3]:
        with stacking(sess, count > 1):
            sess.step_many(call(streams[-count:]))
    assert sess.stats().plans_built == built


def test_only_feeds_and_fetches_cross_the_boundary(sess, streams):
    sess.step_many(call(streams))
    before = sess.stats()
    sess.step_many(call(streams))
    after = sess.stats()
    assert after.bytes_to_device - before.bytes_to_device == len(streams) * (ZEROS.nbytes + 4)
    assert after.bytes_to_host - before.bytes_to_host == len(streams) * ZEROS.nbytes


@pytest.mark.parametrize("rows", [1, 2048])
def test_results_are_writable_and_alias_nothing(sess, rows):
    old, x = (hilt.placeholder(hilt.float32, [rows, 4]) for _ in range(2))
    last, new = hilt.placeholder(hilt.float32, [rows, 4]), old + x @ WEIGHTS
    fed, zeros = data((rows, 4)), np.zeros((rows, 4), np.float32)
    fetches = [new, new, old, x, hilt.constant(zeros), last]
    first = sess.stream(fetches, {old: new, last: hilt.identity(x)}, {old: zeros, last: zeros})
    streams = [first.fork() for _ in range(3)]
    for step in range(3):
        buffer = fed.copy()
        with stacking(sess):
            results = sess.step_many({stream: {x: buffer} for stream in streams}).values()
        total = (step + 1) * fed @ WEIGHTS
        for result in results:
            assert_equal(result, [total, total, step * fed @ WEIGHTS, fed, zeros, fed if step else zeros])
        arrays = [buffer, *itertools.chain(*results)]
        assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))
        for array in arrays:
            array[...] = np.nan


def test_snapshots_handles_and_results_outlast_later_batches(sess, streams):
    results = sess.step_many(call(streams))
    snapshot, handle, fork = streams[1].snapshot(), streams[2].state["total:0"], streams[3].fork()
    for _ in range(4):
        sess.step_many(call(streams[::-1]))
    streams[0].restore(snapshot)
    assert_equal(results.values(), map(gained, range(5)))
    assert_equal([handle.numpy()], [gained(2)])
    later = sess.step_many(call([streams[0], fork]))
    assert_equal(later.values(), [gained(1) + gained(0), gained(3) + gained(1)])


@pytest.mark.parametrize("kept", ["state", "handle", "result"])
@pytest.mark.parametrize(("rows", "count", "calls"), [(256, 16, 12), (2, 512, 48)])
def test_what_one_stream_keeps_does_not_hold_its_batch(sess, kept, rows, count, calls):
    """The batches take 192 MiB in all."""
    old, x = hilt.placeholder(hilt.float32, [None, 1024]), hilt.placeholder(hilt.float32, [rows, 4])
    new = x @ data((4, 1024))
    fetch = {"state": [], "handle": hilt.keep(new), "result": new}[kept]
    first, fed = sess.stream(fetch, {old: new}, {old: np.zeros((0, 1024))}), data((count, rows, 4))

    def survivor():
        with stacking(sess):
            results = sess.step_many({first.fork(): {x: own} for own in fed})
        stream, result = results.popitem()
        return stream if kept == "state" else result

    def resident():
        sess.trim()
        return psutil.Process().memory_info().rss

    survivor()
    before = resident()
    survivors = [survivor() for _ in range(calls)]
    assert resident() - before < 96 << 20
    values = [np.asarray(own.state[old.name] if kept == "state" else own) for own in survivors]
    assert_close(values, [fed[-1] @ data((4, 1024))] * calls)


def test_threads_that_step_the_same_streams_in_opposite_orders_take_turns(sess):
    count, x = hilt.placeholder(hilt.int32, []), hilt.placeholder(hilt.float32, [16, 256])
    # The product is long enough for the GIL to be released.
    fetches, fed = [count, x @ data((256, 256))], {x: data((16, 256))}
    first = sess.stream(fetches, {count: count + 1}, {count: 0})
    streams, rounds = [first.fork() for _ in range(6)], 100
    seen = {stream: [] for stream in streams}

    def together(chosen):
        for _ in range(rounds):
            for stream, (number, _) in sess.step_many(dict.fromkeys(chosen, fed)).items():
                seen[stream].append(number)

    def apart(chosen):
        for stream in chosen * rounds:
            seen[stream].append(stream.step(fed)[0])

    jobs = [
        (together, streams[:5]),
        (together, streams[:0:-1]),
        (together, streams[::-2]),
        (apart, streams[2:4]),
    ]
    threads = [threading.Thread(target=job, args=[chosen], daemon=True) for job, chosen in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()
    for stream, numbers in seen.items():
        assert sorted(numbers) == list(range(rounds * sum(stream in chosen for _, chosen in jobs)))


def test_large_temporaries_are_not_all_alive_at_once():
    """Each stream has one of 36 MB, and the batch would have 2.3 GB."""
    program = """if True:
        import numpy as np, hilt
        with hilt.Graph().as_default() as graph:
            x = hilt.placeholder(hilt.float32, [None])
            square = x[:, None] * x
            sums = hilt.reduce_sum(hilt.cumsum(square, axis=0), axis=0) + hilt.reduce_sum(square)
        sess = hilt.Session(graph)
        fed = {sess.stream(sums): {x: np.full(3000, index % 2, np.float32)} for index in range(64)}
        zeros, ones, *_ = sess.step_many(fed).values()
        print(int(zeros[0]), int(ones[0]), sess.stats().batched_steps)
        print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    results, mebibytes = done.stdout.splitlines()
    assert results == f"0 {3000 * 3001 // 2 + 3000**2} 64"
    assert int(mebibytes) < 700


@pytest.mark.parametrize(
    ("fetch", "wanted"),
    [
        (
            "hilt.while_loop(lambda i, z: i < 2, lambda i, z: (i + 1, hilt.reduce_max(big * z)), [0, 3.])[1]",
            "3",
        ),
        ("hilt.reduce_max(big[k : k + 900])", "1"),
        ("hilt.reduce_max(x @ table.assign_add(hilt.ones([1024, 2048])))", "131072"),
    ],
    ids=["between stages", "between regions", "of a variable"],
)
def test_large_values_are_not_held_for_all_streams_at_once(fetch, wanted):
    """Each stream has one of 8 MB, and the batch would have 1 GB."""
    program = f"""if True:
        import numpy as np, hilt
        with hilt.Graph().as_default() as graph:
            x, k = hilt.placeholder(hilt.float32, [1, 1024]), hilt.placeholder(hilt.int32, [])
            table = hilt.Variable(np.zeros((1024, 2048), np.float32))
            big = hilt.transpose(x) * hilt.concat([x, x], 1)
            fetch = {fetch}
        sess = hilt.Session(graph)
        sess.run(table.initializer)
        rows = [np.full((1, 1024), 1 + (index < 127), np.float32) for index in range(128)]
        fed = {{sess.stream(fetch): {{x: row, k: index}} for index, row in enumerate(rows)}}
        *_, last = sess.step_many(fed).values()
        print(int(last), int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    result, mebibytes = done.stdout.split()
    assert result == wanted
    assert int(mebibytes) < 400


def test_weights_on_the_left_are_shared():
    weights, columns = (
        np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ([512, 1024], [8, 1024, 1])
    )
    with hilt.Graph().as_default() as graph:
        x = hilt.placeholder(hilt.float32, [1024, 1])
        y = hilt.matmul(weights, x)
    sess = hilt.Session(graph)
    results = sess.step_many({sess.stream(y): {x: column} for column in columns})
    np.testing.assert_allclose(list(results.values()), weights @ columns, atol=1e-3)
    assert sess.stats().batched_steps == 8


def test_effects_keep_their_order_over_many_waves():
    with hilt.Graph().as_default() as graph:
        total, x = hilt.Variable(0), hilt.placeholder(hilt.int32, [])
        after = total.assign((total.read_value() * 3 + x) % 1000)
    sess = hilt.Session(graph)
    sess.run(total.initializer)
    results, wanted = sess.step_many({sess.stream(after): {x: n} for n in range(3000)}), 0
    assert list(results.values()) == [wanted := (wanted * 3 + n) % 1000 for n in range(3000)]
