"""Tracing a NaN or an infinity back to where it arose.

One element is followed backwards. At each op, the element of an input that is to blame is found by running
the op again with the others made finite. So an infinity that does no harm, as in a mask, is never followed.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hilt._graph import dtypes
from hilt._graph.graph import Operation
from hilt._graph.tensor import Tensor
from hilt._graph.values import Array
from hilt._runtime.session import Session
from hilt.debug._report import Report, index_of, is_float, widened
from hilt.debug._walk import Walk, is_constant, is_repeatable

# Every function's domain has one of these.
_STAND_INS = (0.5, 2.0)


class _Element(NamedTuple):
    tensor: Tensor
    position: int
    is_nan: bool


def _nonfinite(values: Mapping[Tensor, Array]) -> Iterator[tuple[Tensor, Array, bool]]:
    """Yields tensors with the flat positions of their NaNs, and then with those of their infinities."""
    suspects = {own: widened(value) for own, value in values.items() if is_float(value)}
    for is_nan, test in [(True, np.isnan), (False, np.isinf)]:
        for tensor, value in suspects.items():
            if (positions := np.flatnonzero(test(value))).size:
                yield tensor, positions, is_nan


def _starts(values: Mapping[Tensor, Array]) -> Iterator[_Element]:
    """Yields each tensor's first NaN, and then its first infinity of each sign."""
    for tensor, positions, is_nan in _nonfinite(values):
        signs = np.nan_to_num(widened(values[tensor].ravel()[positions])) > 0
        for first in np.unique(signs, return_index=True)[1][::-1]:
            yield _Element(tensor, int(positions[first]), is_nan)


def _by_experiment(walk: Walk, element: _Element) -> _Element | None:
    """The element of an input that makes `element` what it is, or `None` if its op does so anyway."""
    values = walk.values(walk.operands(element.tensor.op))
    # An elementwise op's culprit is at the same position, so that is tried first.
    groups = [
        (tensor, positions[np.argsort(positions != element.position, kind="stable")], is_nan)
        for tensor, positions, is_nan in _nonfinite(values)
    ]
    starts = np.cumsum([0, *(len(positions) for _, positions, _ in groups)]).tolist()

    def is_spoilt(kept: int, stand_in: float) -> bool:
        changed = {tensor: values[tensor].copy() for tensor, _, _ in groups}
        for start, (tensor, positions, _) in zip(starts, groups, strict=False):
            changed[tensor].flat[positions[max(kept - start, 0) :]] = stand_in
        whole = walk.try_with(element.tensor, changed)
        if whole is None:
            return True
        result = widened(whole).ravel()[element.position :][:1]
        return bool((np.isnan(result) if element.is_nan else ~np.isfinite(result)).any())

    stand_in = next((value for value in _STAND_INS if groups and not is_spoilt(0, value)), None)
    if stand_in is None:
        return None
    count = 1
    if starts[-1] > 1 and not is_spoilt(1, stand_in):
        count = bisect.bisect_left(range(starts[-1]), True, lo=2, key=lambda kept: is_spoilt(kept, stand_in))
    group = bisect.bisect_left(starts, count) - 1
    tensor, positions, is_nan = groups[group]
    return _Element(tensor, int(positions[count - 1 - starts[group]]), is_nan)


def _previous_users(walk: Walk, ran: list[Operation]) -> dict[Operation, Operation]:
    """For each op on a variable or a queue, the one before it. A fed variable comes before all."""
    last: dict[Any, Operation] = {}
    previous = {}
    for op in [*(tensor.op for tensor in walk.fed), *ran]:
        handle = op.inputs[0] if op.inputs and op.inputs[0].dtype is dtypes.resource else None
        if handle is not None and op._kind().is_stateful and walk.stepper.peek(handle) is not None:
            resource = str(walk.stepper.fetch(handle))
            if resource in last:
                previous[op] = last[resource]
            last[resource] = op
    return previous


def _by_likeness(walk: Walk, element: _Element, previous: Operation | None) -> _Element | None:
    """For an op that cannot run again: the like of `element` in its inputs, or in its resource."""
    tensor, operands = element.tensor, walk.operands(element.tensor.op)
    own = widened(walk.values([tensor])[tensor])
    given = [operands[tensor.value_index]] if tensor.op._kind().body else operands
    found = [*previous.outputs, *previous.inputs] if previous else []
    for source, value in walk.values([*given, *found]).items():
        if is_float(value) and value.shape == own.shape:
            # An update changes the other elements, but a read or a dequeue does not.
            is_passed_on = source in given or len(operands) > 1 or np.array_equal(widened(value), own, True)
            there = float(value.flat[element.position])
            if is_passed_on and (np.isnan(there) if element.is_nan else np.isinf(there)):
                return element._replace(tensor=source)
    return None


def _cause(walk: Walk, element: _Element, previous: dict[Operation, Operation]) -> _Element | None:
    op = element.tensor.op
    if element.tensor in walk.fed:
        return None
    if op._choice():
        return element._replace(tensor=walk.operands(op)[1 + element.tensor.value_index])
    if is_repeatable(op):
        return _by_experiment(walk, element)
    return _by_likeness(walk, element, previous.get(op))


def _results(walk: Walk) -> list[Tensor]:
    """The fetches. An op stands for its outputs, and a group, such as a training step, for its ops'."""
    tensors, ops, seen = list(walk.fetched), list(walk.targets), set(walk.targets)
    for op in ops:
        tensors += op.outputs
        members = [] if op.outputs else [own for own in op.control_inputs if own not in seen]
        seen.update(members)
        ops += members
    return tensors


def _explain(walk: Walk, element: _Element, from_infinity: bool = False) -> Report:
    tensor, value = element.tensor, walk.values([element.tensor])[element.tensor]
    index = index_of(element.position, value)
    what = ("NaN" if element.is_nan else f"{float(value[index]):+}") + (f" at {list(index)}" if index else "")
    if tensor in walk.fed:
        reason = f"A feed has {what}."
    elif is_constant(tensor.op):
        reason = f"A constant has {what}."
    elif tensor.op._kind().is_stateful and tensor.op._kind().body:
        reason = f"A loop with state gives {what}; it may come from any of its inputs."
    elif tensor.op._kind().is_stateful:
        reason = f"{tensor.op.type} finds or leaves {what} in {tensor.op.inputs[0].op.name}."
    else:
        reason = f"{tensor.op.type} makes {what}{', from an infinity that it is given' * from_infinity}."
    return walk.report(tensor, reason, index)


def first_nonfinite(sess: Session, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Report | None:
    """Returns a report on where a NaN or an infinity that reaches `fetches` arose; `None` if they are finite.

    An infinity in a constant or a feed is taken as meant, so if one leads to a NaN, the report is on the op
    that made the NaN. The report has `.tensor`, `.node`, `.op_type`, `.reason`, `.index`, and statistics in
    `.output` and `.inputs`.
    """
    with Walk(sess, fetches, feed_dict) as walk:
        previous, meant = _previous_users(walk, list(walk.steps())), None
        for element in _starts(walk.values(_results(walk))):
            made_nan = None
            while cause := _cause(walk, element, previous):
                if element.is_nan and not cause.is_nan:
                    made_nan = element
                element = cause
            if element.is_nan or not (element.tensor in walk.fed or is_constant(element.tensor.op)):
                return _explain(walk, element)
            if made_nan:
                return _explain(walk, made_nan, from_infinity=True)
            meant = meant or element
        return meant and _explain(walk, meant)
