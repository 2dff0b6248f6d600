"""`hilt.math`, with TensorFlow 1's arguments."""

# mypy: disable-error-code="assignment, no-redef"

from typing import TYPE_CHECKING

import hilt
from hilt.compat.v1._ops import (
    argmax,
    argmin,
    reduce_all,
    reduce_any,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_prod,
    reduce_sum,
)
from hilt.compat.v1._spelling import inherit

__all__ = [
    "argmax",
    "argmin",
    "reduce_all",
    "reduce_any",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
]

# Type checkers keep the first definition of a name, as `inherit` does.
if TYPE_CHECKING:
    from hilt.math import *  # noqa: F403
inherit(globals(), hilt.math)
