"""Random graphs, on which streams live through random histories, together and alone.

Whatever reaches a state, a branch or a size is a small whole number, so no order of summation changes it, and
it must match exactly. Only the heads, which nothing reads, are rounded. `HILT_RANDOM_HISTORIES` sets the
number of seeds.
"""

import os
from typing import NamedTuple

import numpy as np
import pytest
from batch_checks import assert_close, assert_equal, noting, state_of

import hilt

SEEDS = int(os.environ.get("HILT_RANDOM_HISTORIES", 200))
WIDTHS = [1, 3, 4, 8, 17, 32]
# The rows of the table that the feed `index` points into.
ENTRIES = 5


class Matrix(NamedTuple):
    """Within a step, matrices whose `rows` are equal have as many rows. It is a number if that is fixed."""

    tensor: hilt.Tensor
    rows: object
    width: int


def small(x):
    """Wraps into -3..3. Unlike clipping, this lets no wrong value come right again."""
    return hilt.floormod(x, 7.0) - 3.0


def digit(x, base):
    """An integer below `base` that depends on all of `x`."""
    return hilt.floormod(hilt.cast(hilt.reduce_sum(x.tensor), hilt.int32), base)


class Random:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def values(self, *shape):
        return self.rng.integers(-3, 4, shape).astype(np.float32)

    def shuffled(self, entries):
        items = list(entries.items())
        return dict(items[i] for i in self.rng.permutation(len(items)))


class Program(Random):
    """Each step makes a matrix, mostly from the newest one."""

    def __init__(self, seed):
        super().__init__(seed, 0)
        self.log, self.variables, self.depth = [], [], 0
        self.rows, self.width = self.pick([None, None, 1, 2]), self.pick(WIDTHS)
        self.index, self.count = (hilt.placeholder(hilt.int32, [], name) for name in ("index", "count"))
        self.gain = self.placeholder("gain", 1, 1)
        self.states = {
            name: self.placeholder(name, rows, self.pick(WIDTHS))
            for name, rows in [("hidden", 1), ("cache", None), ("last", None)]
            if self.chance(0.7)
        }
        x = self.placeholder("x", self.rows, self.width)
        self.matrices = [self.gain, *self.states.values(), x]
        self.updates = {}
        self.block(self.dense(x) if self.chance(0.7) else x, self.rng.integers(4))
        for name, old in self.states.items():
            new = getattr(self, f"next_{name}")(old)
            self.updates[f"{name}:0"] = new.tensor
            self.block(new, self.rng.integers(3))
        last = self.block(self.matrices[-1], self.rng.integers(1, 4))
        self.fetches = [
            {"exact": [last.tensor, self.pick(self.matrices).tensor], "rounded": [self.head(last)]},
            {"exact": [self.pick(self.matrices).tensor], "rounded": []},
        ]

    def __str__(self):
        return "\n".join(self.log)

    def placeholder(self, name, rows, width):
        shape = [rows, width] if self.chance(0.8) else [None, None]
        self.log.append(f"{name}: {rows} by {width}, declared as {shape}")
        return Matrix(hilt.placeholder(hilt.float32, shape, name), rows or name, width)

    def weights(self, *shape):
        if self.depth or self.chance(0.8):
            return hilt.constant(self.values(*shape))
        self.variables.append(hilt.Variable(self.values(*shape)))
        return self.variables[-1].read_value()

    def block(self, x, length):
        steps = [self.dense] * 4 + [self.binary] * 3 + [self.conv, self.reduce, self.cumsum, self.join]
        steps += [self.attend, self.gram, self.flip, self.top, self.embed, self.filter, self.cut, self.repeat]
        steps += [self.look_up, self.look_up, self.divide]
        steps += [self.branch, self.branch, self.loop, self.growing_loop] if self.depth < 2 else []
        self.matrices.append(x)
        for _ in range(length):
            step = self.pick(steps)
            self.log.append(f"{'  ' * self.depth}{step.__name__}")
            x = step(x if self.chance(0.8) else self.pick(self.matrices))
            self.matrices.append(x)
        return x

    def inner(self, x, like):
        """A block inside a branch or a loop, whose matrices cannot be seen from outside."""
        outer, self.depth = list(self.matrices), self.depth + 1
        y = self.fitted(self.block(x, self.rng.integers(3)), like.width)
        self.matrices, self.depth = outer, self.depth - 1
        return y

    def fitted(self, x, width):
        return x if x.width == width else self.dense(x, width)

    def added(self, x, y):
        """The sum, with the rows of `x`."""
        y = self.fitted(y if y.rows in (x.rows, 1) else self.reduce(y), x.width)
        return x._replace(tensor=small(x.tensor + y.tensor))

    def dense(self, x, width=None):
        width = width or self.pick(WIDTHS)
        y = x.tensor @ self.weights(x.width, width)
        y = y + self.weights(width) if self.chance(0.5) else y
        return Matrix(small(hilt.nn.relu(y) if self.chance(0.3) else y), x.rows, width)

    def conv(self, x):
        width, padded = self.pick(WIDTHS), hilt.pad(x.tensor, [[2, 1], [0, 0]])
        y = hilt.nn.conv1d(padded[None], self.weights(3, x.width, width), self.pick([1, 2]), "VALID")
        return Matrix(small(y[0]), object(), width)

    def binary(self, x):
        fits = [y for y in self.matrices if y.rows in (x.rows, 1)]
        y = self.pick(fits)
        y = y if y.width == 1 else self.fitted(y, x.width)
        ops = [hilt.add, hilt.subtract, hilt.multiply, hilt.maximum, lambda a, b: hilt.where(a > b, a, -b)]
        return x._replace(tensor=small(self.pick(ops)(x.tensor, y.tensor)))

    def reduce(self, x):
        # The extreme of no rows is infinite.
        reduce = self.pick([hilt.reduce_sum, hilt.reduce_sum, hilt.reduce_max, hilt.reduce_min])
        y = hilt.clip_by_value(reduce(x.tensor, 0, keepdims=True), -999.0, 999.0)
        return Matrix(small(y), 1, x.width)

    def cumsum(self, x):
        return x._replace(tensor=small(hilt.cumsum(x.tensor, self.pick([0, 1]), reverse=self.chance(0.5))))

    def join(self, x):
        y = self.fitted(self.pick(self.matrices), x.width)
        return Matrix(hilt.concat([x.tensor, self.values(1, x.width), y.tensor], 0), object(), x.width)

    def attend(self, x):
        keys = self.pick(self.matrices)
        scores = hilt.matmul(self.fitted(x, keys.width).tensor, keys.tensor, transpose_b=True)
        return Matrix(small(small(scores) @ keys.tensor), x.rows, keys.width)

    def gram(self, x):
        return Matrix(small(hilt.matmul(x.tensor, x.tensor, transpose_a=True)), x.width, x.width)

    def flip(self, x):
        return x._replace(tensor=hilt.reverse(x.tensor, [self.pick([0, 1])]))

    def top(self, x):
        values, places = hilt.nn.top_k(x.tensor, width := min(x.width, 3))
        return Matrix(small(values + hilt.cast(places, hilt.float32)), x.rows, width)

    def embed(self, x):
        width = self.pick(WIDTHS)
        return Matrix(hilt.gather(self.weights(x.width, width), hilt.argmax(x.tensor, 1)), x.rows, width)

    def filter(self, x):
        return Matrix(hilt.gather(x.tensor, hilt.where(x.tensor[:, 0] >= 0)[:, 0]), object(), x.width)

    def cut(self, x):
        return Matrix(x.tensor[: self.pick([self.count, digit(x, 4)])], object(), x.width)

    def repeat(self, x):
        times = self.pick([self.count, digit(x, 3)])
        return Matrix(hilt.tile(x.tensor[:4], hilt.stack([times, 1])), object(), x.width)

    def look_up(self, x):
        """Fails for a bad `index`."""
        row = hilt.gather(self.weights(ENTRIES, x.width), self.index)
        return x._replace(tensor=small(x.tensor + row))

    def divide(self, x):
        """Fails for some data."""
        return x._replace(tensor=small(x.tensor + hilt.cast(100 // digit(x, 23), hilt.float32)))

    def branch(self, x):
        same_rows = self.chance(0.5)

        def arm():
            y = self.inner(x, like=x)
            return (self.added(x, y) if same_rows else y).tensor

        tests = [digit(x, 2) > 0, digit(x, 5) > 0, self.count > 1, hilt.shape(x.tensor)[0] > 1]
        return Matrix(hilt.cond(self.pick(tests), arm, arm), x.rows if same_rows else object(), x.width)

    def repeated(self, x, body, shape):
        trips = self.pick([digit(x, 4), self.count, 2])
        invariants = [hilt.TensorShape([]), hilt.TensorShape(shape)]
        first = [hilt.constant(0), x.tensor]
        return hilt.while_loop(lambda i, _: i < trips, lambda i, y: (i + 1, body(y)), first, invariants)[1]

    def loop(self, x):
        def body(tensor):
            y = x._replace(tensor=tensor)
            return self.added(y, self.inner(y, like=x)).tensor

        return x._replace(tensor=self.repeated(x, body, [None, None]))

    def growing_loop(self, x):
        def body(tensor):
            more = self.inner(Matrix(tensor, object(), x.width), like=x)
            return hilt.concat([tensor, more.tensor[:2]], 0)

        return Matrix(self.repeated(x, body, [None, None]), object(), x.width)

    def next_hidden(self, old):
        return self.added(old, self.matrices[-1])

    def next_cache(self, old):
        new = self.fitted(self.matrices[-1], old.width)
        grown = hilt.concat([old.tensor, new.tensor if new.rows in ("x", 1, 2) else new.tensor[:3]], 0)
        return Matrix(grown if self.chance(0.8) else grown[-6:], object(), old.width)

    def next_last(self, old):
        """Any matrix, which may be a feed or another state."""
        new = self.fitted(self.pick(self.matrices), old.width)
        return new if new.rows in ("x", 1, 2) else Matrix(new.tensor[:5], object(), old.width)

    def head(self, x):
        y = x.tensor @ (self.rng.standard_normal((x.width, 8), np.float32) / (2 * x.width))
        heads = [
            lambda: hilt.tanh(y),
            lambda: hilt.nn.softmax(y),
            lambda: y * hilt.rsqrt(hilt.reduce_mean(y * y, -1, keepdims=True) + 1.0),
            lambda: hilt.nn.softmax(hilt.matmul(y, y, transpose_b=True)) @ y,
        ]
        return self.pick(heads)()


class History(Random):
    """Each stream of `sess` has a twin in `alone`, to which the same things happen."""

    def __init__(self, seed, program, sess, alone):
        super().__init__(seed, 1)
        self.program, self.sess, self.alone = program, sess, alone
        self.twins, self.failures = {}, 0
        for session in sess, alone:
            session.run([variable.initializer for variable in program.variables])
        for _ in range(self.pick([2, 3, 5, 9, 20])):
            self.pick([self.open, self.fork] if self.twins else [self.open])()

    def live(self, events):
        others = [self.open, self.fork, self.fork, self.reset, self.restore, self.close, self.step_one]
        for event in range(events):
            happen = self.step_some if self.chance(0.6) else self.pick(others)
            with noting(f"at event {event}, {happen.__name__}, in\n{self.program}"):
                happen()
                for stream, twin in self.twins.items():
                    assert_equal(state_of(stream), state_of(twin))

    def any_pair(self):
        return self.pick(list(self.twins.items()))

    def open(self):
        initial = {"gain:0": self.values(1, 1)}
        for name, state in self.program.states.items():
            initial[f"{name}:0"] = self.values(1 if state.rows == 1 else self.pick([0, 0, 1, 4]), state.width)
        fetches = self.program.fetches[self.chance(0.15)]
        stream, twin = (
            session.stream(fetches, self.shuffled(self.program.updates), self.shuffled(initial))
            for session in (self.sess, self.alone)
        )
        self.twins[stream] = twin

    def fork(self):
        stream, twin = self.any_pair()
        self.twins[stream.fork()] = twin.fork()

    def reset(self):
        for each in self.any_pair():
            each.reset()

    def restore(self):
        for each, source in zip(self.any_pair(), self.any_pair(), strict=True):
            each.restore(source.snapshot())

    def close(self):
        if len(self.twins) > 2:
            del self.twins[self.any_pair()[0]]

    def feeds(self, rows, count):
        x = self.values(self.program.rows or rows, self.program.width)
        return {"x:0": x, "index:0": self.rng.integers(ENTRIES), "count:0": count}

    def step_one(self):
        stream, twin = self.any_pair()
        feeds = self.feeds(self.pick([1, 3]), 1)
        if not error_alone(twin, feeds):
            compare(stream.step(feeds), twin.step(feeds))

    def step_some(self):
        streams = list(self.shuffled(self.twins))[: self.pick([1, 2, 3, 99, 99, 99])]
        rows = self.pick([[1], [1], [3], [1, 1, 1, 6], [0, 1, 2, 3, 7]])
        counts = self.pick([[1], [2], [0, 1, 2, 3]])
        plain = {stream: self.shuffled(self.feeds(self.pick(rows), self.pick(counts))) for stream in streams}
        for _ in range(self.pick([0, 0, 0, 0, 1, 2])):
            faults = [{"index:0": ENTRIES}] * 4 + [{"x:0": self.values(2, 33)}, {"index:0": 0.5}]
            plain[self.pick(streams)].update(self.pick(faults))
        given = self.sharing(plain)
        errors = {s: error for s in streams if (error := error_alone(self.twins[s], plain[s]))}
        if errors:
            self.fail(given, errors)
            given = {stream: feeds for stream, feeds in given.items() if stream not in errors}
        results = self.sess.step_many(given)
        assert list(results) == list(given)
        for place, (stream, result) in enumerate(results.items()):
            with noting(f"for stream {place} of {len(results)}"):
                compare(result, self.twins[stream].step(plain[stream]))

    def sharing(self, plain):
        """Gives some streams the very same `x`, and returns the feeds with a handle for it in some or all."""
        x = self.pick(list(plain.values()))["x:0"]
        forms, share = self.pick([[x], [self.sess.put(x)], [x, self.sess.put(x)]]), self.pick([0, 0, 0.5, 1])
        given = dict(plain)
        for stream, feeds in plain.items():
            if self.chance(share):
                feeds["x:0"], given[stream] = x, feeds | {"x:0": self.pick(forms)}
        return given

    def fail(self, given, errors):
        with pytest.raises(hilt.errors.OpError) as caught:
            self.sess.step_many(given)
        error = caught.value
        assert error.stream in errors, error
        assert type(error) is type(errors[error.stream])
        assert str(error).startswith(f"stream {list(given).index(error.stream) + 1} of {len(given)}: ")
        for stream in given:
            assert_equal(state_of(stream), state_of(self.twins[stream]))
        self.failures += 1


def error_alone(stream, feeds):
    try:
        stream.fork().step(feeds)
    except hilt.errors.InvalidArgumentError as error:
        return error
    return None


def compare(actual, expected):
    assert_equal(actual["exact"], expected["exact"])
    assert_close(actual["rounded"], expected["rounded"])


def live(seed):
    """The numbers of steps that ran stacked, and of calls that failed."""
    with hilt.Graph().as_default() as graph:
        program = Program(seed)
    with hilt.Session(graph) as sess, hilt.Session(graph) as alone:
        history = History(seed, program, sess, alone)
        history.live(events=14)
        return sess.stats().batched_steps, history.failures


@pytest.mark.parametrize("seed", range(SEEDS))
def test_together_is_as_alone(seed):
    live(seed)


def test_the_histories_have_batches_and_failures():
    batched, failed = np.count_nonzero([live(seed) for seed in range(12)], axis=0)
    assert batched >= 6
    assert failed >= 6
