"""Runs one function with TensorFlow and with Hilt, and compares values, dtypes and static shapes.

A case is `fn(module, *inputs)`. TensorFlow gives the expected values (eagerly) and static shapes (in a
graph). Hilt then builds the function once per `Mode`, so that constant folding, static inference and
run-time inference all have to reach that answer, and runs it eagerly too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from samples import array, assert_same, dtype_name

import hilt


@dataclass
class Arg:
    """A shape or axis argument: given as a Python value, as a constant tensor, and as a fed tensor."""

    value: Any
    dtype: str = "int32"


class Mode(NamedTuple):
    inputs: str
    args: str = "python"


STATIC = Mode("static shape")
MODES = [Mode("constant"), STATIC, Mode("unknown sizes"), Mode("unknown rank"), Mode("eager")]
ARG_MODES = [
    Mode("static shape", "constant"),
    Mode("static shape", "fed"),
    Mode("unknown sizes", "fed"),
    Mode("eager", "constant"),
]


class Case:
    """`fn(module, *inputs)` and how closely it must match.

    With `ulps` and `atol` at zero the match is exact. `atol` counts machine epsilons, like `ulps`, but of 1.0
    rather than of the result. `reference` computes the values where TensorFlow has no CPU kernel for `fn`.
    """

    def __init__(
        self,
        name: str,
        fn: Callable,
        *inputs,
        ulps=0,
        atol=0,
        signed_zeros=False,
        needs_rank=False,
        needs_sizes=False,
        reference: Callable | None = None,
    ):
        self.name, self.fn, self.inputs, self.reference = name, fn, inputs, reference or fn
        self.tolerance = {"ulps": ulps, "atol": atol, "signed_zeros": signed_zeros}
        modes = MODES + (ARG_MODES if any(isinstance(x, Arg) for x in inputs) else [])
        if not any(isinstance(x, np.ndarray) for x in inputs):
            modes = [mode for mode in modes if mode.inputs in ("static shape", "eager")]
        barred = ["unknown rank", "unknown sizes"][: 2 if needs_sizes else int(needs_rank)]
        self.modes = [mode for mode in modes if mode.inputs not in barred]

    def __str__(self):
        def describe(x):
            if isinstance(x, np.ndarray):
                return f"{dtype_name(x)}{list(x.shape)}"
            return str(x.value if isinstance(x, Arg) else x)

        return "-".join([self.name, *map(describe, self.inputs)]).replace(" ", "")


def each(cases):
    return pytest.mark.parametrize("case", list(cases), ids=str)


def build(module, fn, inputs, mode):
    """Returns the graph, its outputs as a list, and the feeds."""
    placeholder = tf.compat.v1.placeholder if module is tf else module.placeholder
    feeds = {}

    def operand(x):
        if isinstance(x, Arg):
            if mode.args == "python":
                return x.value
            x, how = array(x.value, x.dtype), mode.args
        elif isinstance(x, np.ndarray):
            how = mode.inputs
        else:
            return x
        dtype = getattr(module, dtype_name(x))
        if how == "constant":
            return module.constant(x, dtype)
        tensor = placeholder(
            dtype, {"unknown sizes": [None] * x.ndim, "unknown rank": None}.get(how, x.shape)
        )
        feeds[tensor.name] = x
        return tensor

    with module.Graph().as_default() as graph:
        return graph, _as_list(fn(module, *map(operand, inputs))), feeds


def _as_list(outputs):
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def _as_array(value):
    return np.array(value, object) if isinstance(value, bytes) else np.asarray(value)


def _run_eagerly(module, fn, inputs, args="python"):
    def operand(x):
        if isinstance(x, np.ndarray):
            return module.constant(x, dtype_name(x))
        if isinstance(x, Arg):
            return x.value if args == "python" else operand(array(x.value, x.dtype))
        return x

    outputs = _as_list(fn(module, *map(operand, inputs)))
    return outputs, [_as_array(t.numpy()) for t in outputs]


def run_tensorflow(fn, inputs, module=tf):
    return _run_eagerly(module, fn, inputs)[1]


def run_hilt(fn, inputs, mode, module=hilt):
    if mode.inputs == "eager":
        return _run_eagerly(module, fn, inputs, mode.args)
    graph, outputs, feeds = build(module, fn, inputs, mode)
    with hilt.Session(graph) as sess:
        return outputs, [_as_array(value) for value in sess.run(outputs, feeds)]


def dims(shape):
    return None if shape.rank is None else shape.as_list()


def refines(specific, general):
    """Whether `specific` says all that `general` does. Both are lists of sizes, or None for any rank."""
    if general is None or specific is None:
        return general is None
    return len(specific) == len(general) and all(
        g in (None, s) for s, g in zip(specific, general, strict=True)
    )


def check(case, oracle=tf, module=hilt):
    expected = run_tensorflow(case.reference, case.inputs, oracle)
    inferred = [dims(t.shape) for t in build(oracle, case.fn, case.inputs, STATIC)[1]]
    for mode in case.modes:
        try:
            tensors, values = run_hilt(case.fn, case.inputs, mode, module)
            for tensor, value, want, tf_dims in zip(tensors, values, expected, inferred, strict=True):
                assert_same(value, want, **case.tolerance)
                assert tensor.dtype.name == dtype_name(want)
                shape = dims(tensor.shape)
                assert refines(list(want.shape), shape), f"static shape {shape}, result {want.shape}"
                if mode.inputs in ("constant", "static shape", "eager") and mode.args != "fed":
                    assert refines(shape, tf_dims), f"static shape {shape}, TensorFlow infers {tf_dims}"
        except Exception as error:
            error.add_note(f"in {mode}")
            raise


def check_invalid(case):
    """TensorFlow refuses the case, and so does Hilt: when building or when running, in every mode."""
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        run_tensorflow(case.reference, case.inputs)
    for mode in case.modes:
        with pytest.raises(hilt.errors.InvalidArgumentError):
            run_hilt(case.fn, case.inputs, mode)
            pytest.fail(f"accepted in {mode}")


def op(path, **kwargs):
    """`op("nn.relu")` is `lambda module, *inputs: module.nn.relu(*inputs)`."""

    def call(module, *inputs):
        for part in path.split("."):
            module = getattr(module, part)
        return module(*inputs, **kwargs)

    return call


def call(path, *inputs, options=None, **kwargs):
    """The case that calls one op: `kwargs` go to the op, and `options` to `Case`."""
    name = "-".join([path, *(f"{key}={value}" for key, value in kwargs.items())])
    return Case(name, op(path, **kwargs), *inputs, **(options or {}))
