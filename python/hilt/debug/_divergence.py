"""Finding the first op whose result differs from a reference's.

After each comparison the run goes on from the reference's value. So both sides of the next one had the same
inputs, and rounding cannot build up.
"""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from hilt._graph.dtypes import resource
from hilt._graph.graph import Graph, Operation
from hilt._graph.tensor import Tensor
from hilt._graph.values import Array
from hilt._runtime.session import Session
from hilt.debug import _tolerance
from hilt.debug._onnxruntime import OnnxRuntime
from hilt.debug._report import Report, index_of, widened
from hilt.debug._text import printable
from hilt.debug._tolerance import Tolerance
from hilt.debug._walk import Walk, is_constant, is_repeatable, value_of
from hilt.errors import InvalidArgumentError, _invalid

# Gives what it can of an op's outputs, by name.
Reference: TypeAlias = Callable[[Operation], Mapping[str, Any]]


def _run_of(other: Session, walk: Walk) -> dict[str, Array | None]:
    """The tensors of the same run in `other`, whose graph need only have the same names."""
    fetches = [tensor.name for tensor in walk.fetched]
    targets = [other.graph._find_node(op.name) for op in walk.targets]
    if None in targets:
        raise _invalid(f"the other graph has no op named {walk.targets[targets.index(None)].name!r}")
    ops = [other.graph._operation(node) for node in targets if node is not None]
    feeds = {tensor.name: value for tensor, value in walk.values(list(walk.fed)).items()}
    try:
        theirs = Walk(other, [fetches, ops], feeds)
    except InvalidArgumentError as error:
        raise _invalid(f"in the other model, {error}") from None
    with theirs:
        return {name: value_of(handle) for name, handle in theirs.handles().items()}


def _by_name(arrays: Mapping[Any, Any], graph: Graph) -> dict[str, Any]:
    named, unknown = {}, []
    for key, value in arrays.items():
        try:
            tensor = key if isinstance(key, Tensor) else graph.get_tensor_by_name(getattr(key, "name", key))
        except KeyError as error:
            unknown.append(error.args[0])
            continue
        if tensor.dtype is resource and value is not None:
            unknown.append(f"{tensor.name!r} is a handle; name a tensor that reads it")
        else:
            named[tensor.name] = value
    if unknown and not named:
        raise _invalid(f"nothing can be compared: {unknown[0]}")
    if unknown:
        warnings.warn(f"{len(unknown)} of the arrays are not compared: {unknown[0]}", RuntimeWarning, 3)
    return named


def _as_array(name: str, value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype.kind in "OSUT" and all(isinstance(item, str | bytes) for item in array.flat):
        items = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
        return np.array(items, object).reshape(array.shape)
    if widened(array).dtype.kind not in "biuf":
        raise _invalid(f"cannot compare {name!r} with an array of {array.dtype}")
    return array


class _Comparison:
    def __init__(self, walk: Walk, tolerance: Tolerance, rounds_halves: bool) -> None:
        self.walk, self.tolerance, self.count = walk, tolerance, 0
        # Whether the reference's ops read halves as they are stored.
        self.rounds_halves = rounds_halves
        # Floats that were computed but not compared.
        self.unchecked: set[Tensor] = set()

    def check(self, tensor: Tensor, given: Any) -> Report | None:
        actual = self.walk.value(tensor)
        if actual is None or given is None:
            if not is_constant(tensor.op) and (tensor.dtype.is_floating or self._follows_unchecked(tensor)):
                self.unchecked.add(tensor)
            return None
        expected = _as_array(tensor.name, given)
        unrounded = self.walk.values([tensor], unrounded=True)[tensor]
        has_twin = unrounded.dtype != actual.dtype
        # Unseeded draws differ by design. With one key, what is drawn can be compared.
        if tensor.op.type != "RandomKey":
            self.count += tensor not in self.walk.fed
            is_equal = actual.dtype == expected.dtype and np.array_equal(actual, expected)
            with np.errstate(all="ignore"):
                if not is_equal and (report := self._judge(tensor, actual, unrounded, expected)):
                    return report
            # A rounded value cannot stand for one that is past the range of halves.
            keeps_actual = is_equal or (has_twin and (np.isinf(actual) & np.isfinite(unrounded)).any())
            if keeps_actual and not (has_twin and self.rounds_halves):
                return None
        if tensor not in self.walk.fed:
            self.walk.stepper.replace({tensor: expected.astype(actual.dtype)})
        return None

    def _follows_unchecked(self, tensor: Tensor) -> bool:
        return tensor not in self.walk.fed and not self.unchecked.isdisjoint(self.walk.operands(tensor.op))

    def _judge(self, tensor: Tensor, actual: Array, unrounded: Array, expected: Array) -> Report | None:
        walk, is_fed = self.walk, tensor in self.walk.fed
        who = "A feed" if is_fed else "A constant" if is_constant(tensor.op) else tensor.op.type
        after_unchecked = self._follows_unchecked(tensor)
        who += ", or an op before it that was not compared," * after_unchecked
        if actual.shape != expected.shape or (actual.dtype.kind == "O") != (expected.dtype.kind == "O"):
            return walk.report(tensor, f"{who} differs in its shape or its type.", None, expected)

        inputs = {} if is_fed else walk.values(walk.operands(tensor.op))
        is_loop = not is_fed and tensor.op._kind().is_loop
        slack = _tolerance.UNCHECKED_SLACK if after_unchecked or is_loop else 1
        if is_fed or is_constant(tensor.op):
            # It may only have been rounded to another float type.
            slack = int(_tolerance.epsilon(actual) != _tolerance.epsilon(expected))
        errors = _tolerance.errors(actual, expected)
        if unrounded.dtype != actual.dtype and not self.rounds_halves and tensor not in walk.fetched:
            errors = np.minimum(errors, _tolerance.errors(unrounded, expected))
        bound = self.tolerance.bound(actual, expected, list(inputs.values()), slack)
        if self.tolerance.atol is None and tensor.op.type.startswith("QLinear"):
            bound += 1  # It rounds a float product.
        wrong = errors > bound
        if self.tolerance.is_default and inputs and is_repeatable(tensor.op):
            # Where a rounding error in the inputs moves the result as far, the op is not to blame.
            for changed in _tolerance.nudged(inputs, slack):
                if not wrong.any():
                    break
                moved = walk.try_with(tensor, changed)
                wrong &= errors > bound + _tolerance.leeway(actual, moved, slack == 1)
        if not wrong.any():
            return None
        if is_loop and self.tolerance.is_default and not is_repeatable(tensor.op):
            message = f"{tensor.name} differs, but its loop has state, so rounding or a draw may be the cause"
            warnings.warn(printable(message), RuntimeWarning, 5)
            return None
        index = index_of(int(np.argmax(np.where(wrong, errors, -1))), actual)
        worst = f"{actual[index]!s} is not {expected[index]!s}"
        where = f" in {wrong.sum()} of {wrong.size} elements: at {list(index)}," if index else ":"
        return walk.report(tensor, f"{who} differs{where} {worst}.", index, expected)

    def run(self, reference: Reference, known: Mapping[str, Any]) -> Report | None:
        for tensor in self.walk.fed:
            if tensor.name in known and (report := self.check(tensor, known[tensor.name])):
                return report
        for op in self.walk.steps():
            expected = reference(op)
            for tensor in self.walk.results(op):
                if report := self.check(tensor, expected.get(tensor.name)):
                    return report
        if not self.count:
            raise _invalid(
                "nothing can be compared: the reference has none of the tensors that this run computes"
            )
        return None


def first_divergence(
    sess: Session,
    fetches: Any,
    feed_dict: Mapping[Any, Any] | None,
    against: Session | str | Mapping[Any, Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report | None:
    """Finds the first op of a run whose result differs from a reference's.

    Tensors are matched by name. Each op is given the reference's inputs, so the tolerances bound the error of
    one op. By default they allow for that op's rounding, and constants must be equal.

    Args:
        sess: The session to run in.
        fetches: What to compute, as for `Session.run`.
        feed_dict: The values to feed, as for `Session.run`.
        against: The reference. It is another session, a mapping from names to arrays such as `load_dump`
            returns, or for a graph that was loaded from an ONNX file, `"onnxruntime"`.
        rtol: The error that is allowed as a share of each expected element.
        atol: The absolute error that is allowed on top of that.

    Returns:
        A report on the first tensor that differs, or `None` if none does.

    Raises:
        InvalidArgumentError: The reference has none of the run's tensors, or a tolerance is negative.
        UnavailableError: The reference is `"onnxruntime"`, and that or `onnx` is not installed.

    Example:
        ```python
        with hilt.Graph().as_default() as graph:
            x = hilt.placeholder(hilt.float32, [2])
            y = hilt.square(x, name="y")

        expected = {"y:0": np.array([1, 5], np.float32)}
        report = hilt.debug.first_divergence(hilt.Session(graph), y, {x: [1, 2]}, against=expected)
        assert report is not None
        print(report.reason)  # Square differs in 1 of 2 elements: at [1], 4.0 is not 5.0.
        ```
    """
    for name, value in [("rtol", rtol), ("atol", atol)]:
        if value is not None and not (isinstance(value, numbers.Real) and value >= 0):
            raise _invalid(f"{name} must be a number that is not negative, but is {value!r}")
    with Walk(sess, fetches, feed_dict) as walk:
        is_onnxruntime = isinstance(against, str) and against == "onnxruntime"
        comparison = _Comparison(walk, Tolerance(rtol, atol), rounds_halves=is_onnxruntime)
        if is_onnxruntime:
            with OnnxRuntime(sess.graph, walk) as reference:
                return comparison.run(reference, {})
        if against is sess:
            raise _invalid("a session cannot be compared with itself")
        if isinstance(against, Session):
            arrays = _run_of(against, walk)
        elif isinstance(against, Mapping):
            arrays = _by_name(against, sess.graph)
        else:
            hint = ": pass its `hilt_session`" * hasattr(against, "hilt_session")
            raise _invalid(
                f'expected a session, "onnxruntime" or arrays by name to compare with, not {against!r}{hint}'
            )
        return comparison.run(lambda op: arrays, arrays)
