"""`LogCumSumExp` and the scatters by mean, against onnx's reference."""

import itertools

import numpy as np
import pytest
from onnx_oracle import (
    FED,
    FLOATS,
    INF,
    NAN,
    NUMBERS,
    Case,
    array,
    assert_same,
    data,
    each,
    run_hilt,
    run_reference,
    uniform,
)

from hilt.errors import InvalidArgumentError

ROWS = array([2, 0, -2, 2, 0, 2], "int64")


def extremes(dtype):
    """Rows whose sums overflow, and whose means need rounding or are not finite."""
    if dtype in FLOATS:
        most = np.finfo(dtype).max
        return array([[most, most, -most, INF, INF, NAN], [most, most / 2, -most, 1, -INF, 1]], dtype)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return array([[most, least, least, most, least + 1, 0], [most, least, most, most - 1, least, 1]], dtype)


def cases():
    for dtype in FLOATS:
        for axis in 0, 1, -1:
            yield Case("LogCumSumExp", uniform((3, 40, 2), dtype, -30, 30), axis=axis, ulps=4)
        yield Case(
            "LogCumSumExp",
            array([*itertools.product([-INF, INF, NAN, -1e4, 1e4, 1], repeat=3)], dtype),
            axis=1,
            ulps=1,
        )
    yield Case("LogCumSumExp", data((2, 0)), axis=1)
    for dtype in NUMBERS:
        mean = {"reduction": "mean", "ulps": 1}
        yield Case("ScatterND", data((4, 3), dtype), ROWS[:, None], data((6, 3), dtype), **mean)
        yield Case(
            "ScatterElements", data((2, 4), dtype), ROWS.reshape(2, 3), data((2, 3), dtype), axis=1, **mean
        )
        yield Case(
            "ScatterND", extremes(dtype), array([[0], [0]], "int64"), extremes(dtype)[::-1].copy(), **mean
        )
    yield Case("ScatterND", data((4, 3)), ROWS[:0, None], data((0, 3)), reduction="mean")


@each(cases())
def test_against_the_reference(case):
    (expected,) = run_reference(*case.build(29, FED))
    for mode in case.modes():
        assert_same(run_hilt(*case.build(29, mode))[0], expected, case.ulps)


def test_a_small_term_is_not_lost():
    (y,) = run_hilt(*Case("LogCumSumExp", array([0, -50], "float64")).build(29, FED))
    np.testing.assert_allclose(y, [0, np.exp(-50)], rtol=1e-15)


@each(
    [
        Case("LogCumSumExp", data(())),
        Case("LogCumSumExp", data((2,)), axis=1),
        Case("LogCumSumExp", data((2,), "int32")),
        Case("ScatterND", data((4,), "bool"), ROWS[:, None], data((6,), "bool"), reduction="mean"),
        Case("ScatterND", data((2,)), ROWS[:, None], data((6,)), reduction="mean"),
    ]
)
def test_invalid(case):
    with pytest.raises(InvalidArgumentError):
        run_hilt(*case.build(29, FED))
