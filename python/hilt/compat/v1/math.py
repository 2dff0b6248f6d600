"""`hilt.math`, with TensorFlow 1's arguments."""

# isort: off
import hilt
from hilt.math import *  # noqa: F403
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
)  # noqa: F401

__all__ = [*hilt.math.__all__]
