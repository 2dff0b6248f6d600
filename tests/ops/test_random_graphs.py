"""Random graphs against numpy: fused, unfused, with an inner tensor fed, and at two sets of sizes.

numpy evaluates each graph in interval arithmetic: every element gets the lowest and the highest value that
rounding could give it. So no fixed tolerance is needed. Where a graph is ill-conditioned (a comparison of
nearly equal values, say) those elements get a wide interval, and all others stay a few ulps wide, or exact.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from tf_oracle import dims, refines

import hilt

FLOATS = ["float32", "float64"]
NUMBERS = [*FLOATS, "int32"]
EVERY = [*NUMBERS, "bool"]
# One axis's size in the first run and in the second. The odd sizes leave a tail after any vector width.
SIZES = [(3, 3), (2, 5), (1, 1), (4, 1), (1, 6), (8, 8), (17, 17), (33, 16), (7, 67)]
MOST_ELEMENTS, LARGEST_VALUE = 50_000, 2**30


@dataclass(eq=False)
class Node:
    """`build(*tensors)` makes the tensor. `bounds(*intervals)` gives its (low, high), in float64."""

    text: str
    dtype: str
    shapes: list[tuple]
    operands: tuple
    build: Callable
    bounds: Callable | None  # None for a placeholder


def sample(rng, shape, dtype):
    if dtype in FLOATS:
        return np.asarray(rng.uniform(-2, 2, shape), dtype)
    return np.asarray(rng.integers(0 if dtype == "bool" else -4, 2 if dtype == "bool" else 5, shape), dtype)


def exactly(value):
    return np.stack([value, value]).astype(np.float64)


def hull(*values):
    values = np.broadcast_arrays(*values)
    return np.min(values, axis=0), np.max(values, axis=0)


def magnitude(x):
    return np.maximum(-x[0], x[1])


def monotonic(fn):
    """The bounds of a function that only rises, or only falls, in each operand while the others are held."""
    return lambda *xs: hull(*itertools.starmap(fn, itertools.product(*xs)))


def rising(fn):
    return lambda *xs: (fn(*(x[0] for x in xs)), fn(*(x[1] for x in xs)))


def absolute(x):
    return np.maximum(np.maximum(x[0], -x[1]), 0), magnitude(x)


def equal(a, b):
    return (a[0] == b[1]) & (a[1] == b[0]), (a[0] <= b[1]) & (b[0] <= a[1])


def rounded(bounds, dtype, ulps, floor=0.0):
    """Allows an error of `ulps` epsilons of the result's magnitude plus `floor`."""
    if dtype not in FLOATS or not ulps:
        return bounds
    info = np.finfo(dtype)

    def widened(*xs):
        low, high = bounds(*xs)
        error = ulps * float(info.eps) * (magnitude((low, high)) + floor) + float(info.tiny)
        return low - error, high + error

    return widened


def summed(bounds, dtype, total_magnitude, terms):
    """Allows the error of a sum taken in any order: an epsilon, per term, of the terms' total magnitude."""
    eps = float(np.finfo(dtype).eps) if dtype in FLOATS else 0

    def widened(x):
        (low, high), error = bounds(x), (terms(x[0]) + 2) * eps * total_magnitude(magnitude(x))
        return low - error, high + error

    return widened


# name: dtypes, bounds, then the error allowed, as for `rounded`.
ELEMENTWISE = {
    "negative": (NUMBERS, monotonic(np.negative), 0),
    "abs": (NUMBERS, absolute, 0),
    "square": (NUMBERS, lambda x: np.square(absolute(x)), 2),
    "sign": (NUMBERS, rising(np.sign), 0),
    "relu": (NUMBERS, rising(lambda x: np.maximum(x, 0)), 0),
    "floor": (FLOATS, rising(np.floor), 0),
    "tanh": (FLOATS, rising(np.tanh), 8, 1.0),
    "sigmoid": (FLOATS, rising(lambda x: (1 + np.tanh(x / 2)) / 2), 8, 1.0),
    "exp": (FLOATS, rising(np.exp), 8),
    "log": (FLOATS, rising(np.log), 8, 1.0),
    "sqrt": (FLOATS, rising(np.sqrt), 2),
    "logical_not": (["bool"], monotonic(np.logical_not), 0),
    "add": (NUMBERS, rising(np.add), 2),
    "subtract": (NUMBERS, monotonic(np.subtract), 2),
    "multiply": (NUMBERS, monotonic(np.multiply), 2),
    "divide": (FLOATS, monotonic(np.divide), 3),
    "maximum": (NUMBERS, rising(np.maximum), 0),
    "minimum": (NUMBERS, rising(np.minimum), 0),
    "less": (NUMBERS, monotonic(np.less), 0),
    "greater_equal": (NUMBERS, monotonic(np.greater_equal), 0),
    "equal": (EVERY, equal, 0),
    "logical_and": (["bool"], rising(np.logical_and), 0),
    "logical_or": (["bool"], rising(np.logical_or), 0),
}
NAMES = list(ELEMENTWISE)
UNARY, BINARY = NAMES[: NAMES.index("add")], NAMES[NAMES.index("add") :]
COMPARISONS = ["less", "greater_equal", "equal"]
REDUCTIONS = {
    "sum": NUMBERS,
    "mean": FLOATS,
    "max": NUMBERS,
    "min": NUMBERS,
    "all": ["bool"],
    "any": ["bool"],
}


class Program:
    """A graph drawn by hypothesis. Each step adds a few nodes, mostly on top of the newest one."""

    def __init__(self, draw):
        self.draw, self.nodes = draw, []
        self.rng = np.random.default_rng(draw(st.integers(0, 99)))
        self.placeholder(
            self.pick(["float32"] * 2 + EVERY), draw(st.lists(st.sampled_from(SIZES), min_size=1, max_size=3))
        )
        steps = [self.binary] * 4 + [self.unary] * 2 + [self.where, self.cast, self.transpose, self.slice]
        steps += [self.reshape, self.reduce, self.concat, self.dense]
        for _ in range(self.pick(range(2, 13))):
            x = self.pick([self.nodes[-1]] * 3 + [self.pick(self.nodes)])
            self.pick(steps if x.shapes[0] else [self.binary, self.unary, self.cast, self.reshape])(x)
        self.fed = self.pick([node for node in self.nodes[:-1] if node.bounds] or self.nodes[:1])

    def __repr__(self):
        at = self.nodes.index
        lines = [f"{at(n)}: {n.text} of {[*map(at, n.operands)]}: {n.dtype} {n.shapes}" for n in self.nodes]
        return "\n".join(["", *lines, f"fed: {at(self.fed)}"])

    def pick(self, choices):
        return self.draw(st.sampled_from(choices))

    def add(self, text, dtype, operands, build, bounds, shapes=None):
        shapes = shapes or [
            np.shape(bounds(*(np.ones((2, *x.shapes[run])) for x in operands))[0]) for run in (0, 1)
        ]
        assume(max(map(math.prod, shapes)) <= MOST_ELEMENTS)
        self.nodes.append(Node(text, dtype, shapes, tuple(operands), build, bounds))
        return self.nodes[-1]

    def placeholder(self, dtype, sizes):
        hidden = self.draw(st.booleans())
        static = [None if hidden or first != second else first for first, second in sizes]
        shapes = [tuple(size[run] for size in sizes) for run in (0, 1)]
        return self.add(
            f"placeholder {static}",
            dtype,
            [],
            lambda: hilt.placeholder(getattr(hilt, dtype), static),
            None,
            shapes,
        )

    def constant(self, value, dtype):
        value = np.asarray(value, dtype)
        return self.add("constant", dtype, [], lambda: hilt.constant(value), lambda: exactly(value))

    def partner(self, x, dtype):
        """An old node, a new placeholder or a new constant that broadcasts with `x` in both runs."""

        def fits(y):
            axes = (zip(a[::-1], b[::-1], strict=False) for a, b in zip(x.shapes, y.shapes, strict=True))
            return y.dtype == dtype and all(m == n or 1 in (m, n) for run in axes for m, n in run)

        kind, old = self.pick(["old", "placeholder", "constant", "old"]), [*filter(fits, self.nodes)]
        if kind == "old" and old:
            return self.pick(old)
        sizes = [
            self.pick([size, size, SIZES[0] if size == (1, 1) else (1, 1)])
            for size in zip(*x.shapes, strict=True)
        ]
        sizes = sizes[self.pick(range(len(sizes) + 1)) :]
        if kind == "constant":
            return self.constant(sample(self.rng, [a if a == b else 1 for a, b in sizes], dtype), dtype)
        return self.placeholder(dtype, sizes)

    def apply(self, name, *xs):
        _, bounds, *error = ELEMENTWISE[name]
        dtype = "bool" if name in COMPARISONS else xs[0].dtype
        op = getattr(hilt.nn if name == "relu" else hilt.math, name)
        return self.add(name, dtype, xs, op, rounded(bounds, dtype, *error))

    def at_least_one(self, x):
        return self.apply("add", self.apply("abs", x), self.constant(1, x.dtype))

    def unary(self, x):
        name = self.pick([name for name in UNARY if x.dtype in ELEMENTWISE[name][0]])
        if name == "exp":
            x = self.apply("minimum", x, self.constant(3, x.dtype))
        self.apply(name, self.at_least_one(x) if name in ("log", "sqrt") else x)

    def binary(self, x):
        name = self.pick([name for name in BINARY[:4] + BINARY if x.dtype in ELEMENTWISE[name][0]])
        a, b = self.draw(st.permutations([x, self.partner(x, x.dtype)]))
        self.apply(name, a, self.at_least_one(b) if name == "divide" else b)

    def where(self, x):
        if x.dtype == "bool":
            a = self.partner(x, dtype := self.pick(EVERY))
            operands = [x, a, self.constant(sample(self.rng, (), dtype), dtype)]
        else:
            other = self.partner(x, x.dtype)
            operands = [self.apply("less", x, self.constant(1, x.dtype)), other, x]
        self.add("where", operands[1].dtype, operands, hilt.where, monotonic(np.where))

    def cast(self, x, dtypes=EVERY):
        dtype = self.pick([dtype for dtype in dtypes if dtype != x.dtype])
        convert = rising(np.trunc if dtype == "int32" else lambda x: x.astype(dtype))
        bounds = (lambda x: convert(absolute(x))) if dtype == "bool" else convert
        return self.add("cast", dtype, [x], lambda x: hilt.cast(x, getattr(hilt, dtype)), bounds)

    def view(self, text, x, build, fn):
        return self.add(text, x.dtype, [x], build, rising(fn))

    def transpose(self, x):
        perm = self.draw(st.permutations(range(len(x.shapes[0]))[::-1]))
        self.view(f"transpose {perm}", x, lambda x: hilt.transpose(x, perm), lambda x: x.transpose(perm))

    def slice(self, x):
        def part(smallest):
            inner = [np.s_[1:], np.s_[:-1], np.s_[1::3]] if smallest > 1 else []
            return self.pick([np.s_[::-1], np.s_[:], np.s_[::2], np.s_[:2], np.s_[::-2], 0, -1, *inner])

        index = tuple(part(min(size)) for size in zip(*x.shapes, strict=True))
        self.view(f"slice {index}", x, lambda x: x[index], lambda x: x[index])

    def reshape(self, x):
        common = math.gcd(*map(math.prod, x.shapes))
        n = self.pick([n for n in range(min(common, 70), 0, -1) if common % n == 0])
        shape = self.pick([[-1, n], [n, -1], [n, 1, -1], [-1], *(["reversed"] if x.shapes[0] else [])])
        self.view(
            f"reshape {shape}",
            x,
            lambda x: hilt.reshape(x, hilt.reverse(hilt.shape(x), [0]) if shape == "reversed" else shape),
            lambda x: x.reshape(x.shape[::-1] if shape == "reversed" else shape),
        )

    def reduce(self, x):
        name = self.pick([name for name, dtypes in REDUCTIONS.items() if x.dtype in dtypes])
        axes = tuple(self.draw(st.lists(st.sampled_from(range(len(x.shapes[0]))), min_size=1, unique=True)))
        keep = self.draw(st.booleans())

        def fn(x):
            return getattr(np, name)(x, axes, keepdims=keep)

        bounds = rising(fn)
        if name in ("sum", "mean"):
            bounds = summed(bounds, x.dtype, fn, lambda x: math.prod(x.shape[axis] for axis in axes))
        op = getattr(hilt, f"reduce_{name}")
        self.add(f"{name} {axes}", x.dtype, [x], lambda x: op(x, list(axes), keepdims=keep), bounds)

    def concat(self, x):
        sizes = list(zip(*x.shapes, strict=True))
        axis = self.pick(range(len(sizes)))
        sizes[axis] = self.pick(SIZES[:5])
        twins = [y for y in self.nodes if (y.dtype, y.shapes) == (x.dtype, x.shapes)]
        parts = self.draw(st.permutations([x, self.pick(twins), self.placeholder(x.dtype, sizes)]))
        bounds = rising(lambda *xs: np.concatenate(xs, axis))
        self.add(f"concat {axis}", x.dtype, parts, lambda *xs: hilt.concat(list(xs), axis), bounds)

    def dense(self, x):
        """Constant weights, a bias and an activation: what a matmul's epilogue can fuse."""
        if x.dtype == "bool":
            x = self.cast(x, NUMBERS)
        k = math.gcd(*(shape[-1] for shape in x.shapes))
        if len(x.shapes[0]) < 2 or any(shape[-1] != k for shape in x.shapes):
            x = self.view(
                f"reshape [-1, {k}]", x, lambda x: hilt.reshape(x, [-1, k]), lambda x: x.reshape(-1, k)
            )
        w, flip = sample(self.rng, (k, self.pick([5, 1, 16, 37])), x.dtype), self.draw(st.booleans())
        up, down = np.maximum(w, 0).astype(np.float64), np.minimum(w, 0).astype(np.float64)
        bounds = summed(
            lambda x: (x[0] @ up + x[1] @ down, x[1] @ up + x[0] @ down),
            x.dtype,
            lambda x: x @ (up - down) + 2,  # A kernel may start its sum from the bias, which is below 2.
            lambda x: k,
        )
        y = self.add(
            f"matmul {w.shape} transpose_b={flip}",
            x.dtype,
            [x],
            lambda x: hilt.matmul(x, hilt.constant(w.T if flip else w), transpose_b=flip),
            bounds,
        )
        if self.pick([True, True, False]):
            y = self.apply("add", y, self.constant(sample(self.rng, w.shape[1:], x.dtype), x.dtype))
        if activation := self.pick(["relu", None, *(["tanh", "sigmoid"] if x.dtype in FLOATS else [])]):
            self.apply(activation, y)

    def inputs(self, run, seed):
        rng = np.random.default_rng([run, seed])
        return {node: sample(rng, node.shapes[run], node.dtype) for node in self.nodes if not node.bounds}

    def evaluate(self, feeds):
        bounds = {}
        for node in self.nodes:
            found = exactly(feeds[node]) if node in feeds else node.bounds(*map(bounds.get, node.operands))
            bounds[node] = np.array(found, np.float64)
            assume(np.abs(bounds[node]).max() < LARGEST_VALUE)  # Nothing overflows.
        return bounds


@st.composite
def programs(draw):
    return Program(draw)


def check(program, fetches, feed_inner=False):
    tensors = {}
    with hilt.Graph().as_default() as graph:
        for node in program.nodes:
            tensors[node] = node.build(*map(tensors.get, node.operands))
    with hilt.Session(graph) as sess:
        for seed, run in enumerate([0, 1, 0]):
            feeds = program.inputs(run, seed)
            if feed_inner:  # A value that the tensor has on other inputs is safe for the ops that read it.
                other = program.evaluate(program.inputs(run, seed + 3))[program.fed][1]
                feeds[program.fed] = np.asarray(other).astype(program.fed.dtype)
            bounds = program.evaluate(feeds)
            values = sess.run([tensors[node] for node in fetches], {tensors[n]: x for n, x in feeds.items()})
            for node, value in zip(fetches, values, strict=True):
                where = f"node {program.nodes.index(node)} in run {seed}"
                assert (value.dtype.name, value.shape) == (node.dtype, node.shapes[run]), where
                assert refines(list(value.shape), dims(tensors[node].shape)), where
                value = np.asarray(value, np.float64)
                assert not np.isnan(value).any(), where
                np.testing.assert_array_equal(value, np.clip(value, *bounds[node]), where)


seeded = settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@seeded
@given(programs())
def test_fused_and_unfused(program):
    check(program, program.nodes[-1:])
    check(program, program.nodes)  # A tensor that is fetched cannot be fused away.


@seeded
@given(programs())
def test_an_inner_tensor_is_fed_or_fetched(program):
    check(program, program.nodes[-1:], feed_inner=True)
    check(program, [program.nodes[-1], program.fed])
