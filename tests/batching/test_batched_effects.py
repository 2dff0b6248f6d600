"""Effects in a batch happen in the order given, as if each stream had stepped in its turn."""

import numpy as np
import pytest
from batch_checks import assert_equal, stacking, state_of
from samples import data

import hilt
from hilt.errors import InvalidArgumentError, OutOfRangeError

WEIGHTS = data((4, 4)) * 4


def small(x):
    """Keeps whole numbers small, so that they stay exact."""
    return hilt.floormod(x, 11.0)


def rows(seed):
    return data((1, 4), seed=seed) * 4


def after(effect, fn):
    with hilt.control_dependencies([effect]):
        return fn()


def accumulate(x, v):
    return small(x @ small(v.assign_add(hilt.tile(x, [4, 1]))))


def read_use_assign(x, v):
    y = small(x @ v.read_value())
    return after(v.assign(small(hilt.transpose(y) + x)), lambda: y + 0)


def assign_then_read(x, v):
    return after(v.assign(hilt.transpose(x) * x), lambda: x @ v.read_value())


def read_then_unrelated_write(x, v):
    y = x @ v.read_value()
    return after(y, lambda: after(v.assign_add(np.ones((4, 4), "f")), lambda: y + 0))


def write_twice(x, v):
    y = x @ small(v.assign_add(hilt.tile(x, [4, 1])))
    return small(y @ v.assign(small(hilt.transpose(y) - x)))


def write_in_a_branch(x, v):
    return hilt.cond(x[0, 0] > 5, lambda: read_use_assign(x, v), lambda: small(x @ v.read_value()))


def read_and_write_in_a_loop(x, v):
    trips = hilt.cast(x[0, 0], hilt.int32) % 3
    return hilt.while_loop(lambda i, _: i < trips, lambda i, y: (i + 1, read_use_assign(y, v)), [0, x])[1]


def read_in_a_loop_and_write_after(x, v):
    _, y = hilt.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, small(y @ v.read_value())), [0, x])
    return after(v.assign(small(hilt.transpose(y) + x)), lambda: y + 0)


def read_and_write_in_a_branch(x, v):
    y = small(x @ v.read_value())
    return hilt.cond(y[0, 0] > 5, lambda: after(v.assign(hilt.transpose(y) + x), lambda: y + 1), lambda: y)


def fetch_the_variable(x, v):
    return [v.assign_add(hilt.tile(x, [4, 1])), v]


def delay_by_a_queue(x, v):
    queue = hilt.FIFOQueue(100, hilt.float32, [[1, 4]])
    sent = queue.enqueue(x)
    return after(sent, lambda: hilt.cond(queue.size() > 2, queue.dequeue, lambda: -x))


def pass_through_a_queue_of_one(x, v):
    """If every stream enqueued before the first dequeued, the second would wait for ever."""
    queue = hilt.FIFOQueue(1, hilt.float32, [[1, 4]])
    return after(queue.enqueue(x), queue.dequeue)


def enqueue_twice(x, v):
    queue = hilt.FIFOQueue(1000, hilt.float32, [[1, 4]])
    second = after(queue.enqueue(x), lambda: queue.enqueue(small(x @ WEIGHTS)))
    return after(second, queue.dequeue)


def random_bits(seed):
    return hilt.floor(hilt.random.uniform([1, 4], 0, 8, seed=seed))


def draw_twice(x, v):
    return small((x + random_bits(1)) @ WEIGHTS) * random_bits(2)


def draw_in_a_branch(x, v):
    return hilt.cond(x[0, 0] > 5, lambda: x + random_bits(1), lambda: x)


def draw_in_a_loop(x, v):
    trips = hilt.cast(x[0, 0], hilt.int32) % 3
    return hilt.while_loop(lambda i, _: i < trips, lambda i, y: (i + 1, y * 2 + random_bits(1)), [0, x])[1]


EFFECTS = [accumulate, read_use_assign, assign_then_read, read_then_unrelated_write, write_twice]
EFFECTS += [write_in_a_branch, read_and_write_in_a_branch, read_and_write_in_a_loop]
EFFECTS += [read_in_a_loop_and_write_after, fetch_the_variable]
EFFECTS += [delay_by_a_queue, pass_through_a_queue_of_one, enqueue_twice]
EFFECTS += [draw_twice, draw_in_a_branch, draw_in_a_loop]


@pytest.mark.parametrize("kinds", [1, 2], ids=["alike", "interleaved_with_other_fetches"])
@pytest.mark.parametrize("effect", EFFECTS)
def test_effects_are_those_of_stepping_each(sess, alone, effect, kinds):
    old, x = (hilt.placeholder(hilt.float32, [1, 4]) for _ in range(2))
    v, new = hilt.Variable(WEIGHTS), small((old + x) @ WEIGHTS)
    results = effect(new, v)
    results = results if isinstance(results, list) else [results @ WEIGHTS]
    fetches = [results, [*results, new]]
    streams, twins = (
        [session.stream(fetches[place % kinds], {old: new}, {old: rows(place)}) for place in range(9)]
        for session in (sess, alone)
    )
    for session in sess, alone:
        session.run(v.initializer)
    rng = np.random.default_rng(0)
    for count in 9, 2, 5, 1, 9:
        given = {place: {x: rows(rng.integers(99))} for place in rng.permutation(9)[:count]}
        together = sess.step_many({streams[place]: own for place, own in given.items()}, timeout=30)
        for place, own in given.items():
            assert_equal(together[streams[place]], twins[place].step(own))
            assert_equal(state_of(streams[place]), state_of(twins[place]))
        assert_equal([sess.run(v)], [alone.run(v)])


def test_a_stream_that_only_reads_sees_the_writes_before_it(sess):
    x, v = hilt.placeholder(hilt.float32, [1, 4]), hilt.Variable(WEIGHTS)
    reader, writer = sess.stream(x @ v), sess.stream(v.assign_add(hilt.tile(x, [4, 1])))
    sess.run(v.initializer)
    kinds = [reader, reader, writer, reader, writer, writer, reader]
    results = sess.step_many({kind.fork(): {x: rows(seed)} for seed, kind in enumerate(kinds)})
    value, expected = WEIGHTS, []
    for seed, kind in enumerate(kinds):
        value = value + rows(seed) if kind is writer else value
        expected.append(value if kind is writer else rows(seed) @ value)
    assert_equal(results.values(), expected)


def test_a_batch_sees_a_variable_change_between_calls(sess):
    x, v = hilt.placeholder(hilt.float32, [1, 4]), hilt.Variable(WEIGHTS)
    first, double = sess.stream(x @ v), v.assign(v * 2)
    given = {first.fork(): {x: rows(seed)} for seed in range(3)}
    sess.run(v.initializer)
    for factor in 1, 2, 4:
        with stacking(sess):
            assert_equal(sess.step_many(given).values(), [rows(seed) @ WEIGHTS * factor for seed in range(3)])
        sess.run(double)


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    """Its signature `read` multiplies by a variable, and `update` then adds to that."""
    import tensorflow as tf

    module, folder = tf.Module(), tmp_path_factory.mktemp("saved")
    module.weights = tf.Variable(WEIGHTS)

    def update(x):
        y = x @ module.weights
        module.weights.assign_add(tf.tile(x, [4, 1]))
        return {"y": y}

    functions = {"read": lambda x: {"y": x @ module.weights}, "update": update}
    spec = tf.TensorSpec([1, 4], name="x")
    traced = {
        name: tf.function(f, autograph=False).get_concrete_function(spec) for name, f in functions.items()
    }
    tf.saved_model.save(module, str(folder), traced)
    return folder


@pytest.mark.parametrize("names", ["update update update", "read read update read read", "read update read"])
def test_a_variable_that_still_has_its_saved_value(saved_model, names):
    graph, value = hilt.load(saved_model, signature="read"), WEIGHTS
    with hilt.Session(graph) as sess:
        for call in ["read", "read"], names.split(), ["read", "read"], names.split():
            given, expected = {}, []
            for seed, name in enumerate(call):
                signature = graph.signatures[name]
                given[sess.stream(signature.outputs["y"])] = {signature.inputs["x"]: rows(seed)}
                expected.append(rows(seed) @ value)
                value = value + rows(seed) if name == "update" else value
            with stacking(sess, "update" not in call):
                assert_equal(sess.step_many(given).values(), expected)


class Consumers:
    """Each step dequeues `taken` numbers and adds them to its total. It then fails if `index` is not 0."""

    def __init__(self, sess, taken, supply):
        self.sess, self.queue = sess, hilt.FIFOQueue(20, hilt.float32, [[]])
        total, self.index = hilt.placeholder(hilt.float32, [1, 4], "total"), hilt.placeholder(hilt.int32, [])
        self.numbers = self.queue.dequeue_many(taken)
        new = total + hilt.reduce_sum(self.numbers) * (np.ones((1, 4), "f") @ WEIGHTS)
        checked = hilt.gather(hilt.reshape(self.numbers, [1, -1]), self.index)
        first = sess.stream(checked, {total: new}, {total: np.zeros((1, 4))})
        self.streams = [first.fork() for _ in range(4)]
        sess.run(self.queue.enqueue_many(np.arange(1, supply + 1, dtype="f")))

    def step(self, indices, **options):
        given = {stream: {self.index: index} for stream, index in zip(self.streams, indices, strict=False)}
        return [result.tolist() for result in self.sess.step_many(given, **options).values()]

    def left(self):
        assert not any(state_of(stream)["total:0"].any() for stream in self.streams)
        return self.sess.run(self.queue.dequeue_many(self.queue.size())).tolist()


def test_elements_are_dequeued_in_the_order_given(sess):
    consumers = Consumers(sess, taken=2, supply=12)
    assert consumers.step([0] * 4) == [[1, 2], [3, 4], [5, 6], [7, 8]]
    consumers.streams.reverse()
    assert consumers.step([0] * 2) == [[9, 10], [11, 12]]


@pytest.mark.parametrize("place", [0, 2, 3])
def test_a_bad_element_is_used_up_and_the_others_go_back_in_order(sess, place):
    consumers = Consumers(sess, taken=2, supply=10)
    with pytest.raises(InvalidArgumentError) as caught:
        consumers.step([int(own == place) for own in range(4)])
    assert caught.value.stream is consumers.streams[place]
    assert consumers.left() == [n for n in range(1, 11) if (n - 1) // 2 != place]


def test_a_bad_feed_takes_no_element(sess):
    consumers = Consumers(sess, taken=2, supply=10)
    with pytest.raises(InvalidArgumentError) as caught:
        consumers.step([0, 0, 0.5, 0])
    assert caught.value.stream is consumers.streams[2]
    assert consumers.left() == list(range(1, 11))


def test_elements_go_back_when_a_later_stream_finds_the_queue_closed(sess):
    consumers = Consumers(sess, taken=2, supply=5)
    sess.run(consumers.queue.close())
    with pytest.raises(OutOfRangeError) as caught:
        consumers.step([0] * 4)
    assert caught.value.stream is consumers.streams[2]
    assert consumers.left() == [1, 2, 3, 4, 5]


def test_elements_go_back_when_a_stream_with_other_fetches_fails(sess):
    consumers = Consumers(sess, taken=1, supply=6)
    consumers.streams.insert(3, failing := sess.stream(hilt.gather([1.0], consumers.index)))
    with pytest.raises(InvalidArgumentError) as caught:
        consumers.step([0, 0, 0, 1, 0])
    assert caught.value.stream is failing
    consumers.streams.remove(failing)
    assert consumers.left() == [1, 2, 3, 4, 5, 6]


def test_a_call_that_fails_repeats_no_effect(sess):
    x, index = hilt.placeholder(hilt.float32, [1, 4]), hilt.placeholder(hilt.int32, [])
    counts, queue = hilt.Variable(np.zeros((1, 4), "f")), hilt.FIFOQueue(20, hilt.int64, [[]])
    effects = hilt.group(counts.assign_add(x), queue.enqueue(hilt.argmax(x[0])))
    first = sess.stream(after(effects, lambda: hilt.gather(x @ WEIGHTS, index)))
    sess.run(counts.initializer)
    given = {first.fork(): {x: np.eye(4)[[place]], index: int(place == 2)} for place in range(4)}
    with pytest.raises(InvalidArgumentError, match=r"^stream 3 of 4: "):
        sess.step_many(given)
    sent = sess.run(queue.dequeue_many(queue.size())).tolist()
    assert sent == list(range(len(sent)))
    assert sess.run(counts).max() <= 1
