"""Runs TensorFlow 1 session code: `import hilt.compat.v1 as tf`.

It is all of `hilt`, with the old names, argument orders and defaults.
"""

# The old spellings come last, to replace the new.
# isort: off
import hilt
from hilt import *  # noqa: F403
import hilt.compat.v1.math as math
import hilt.compat.v1.nn as nn
from hilt.compat.v1 import raw_ops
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
    cond,
    convert_to_tensor,
    div,
    expand_dims,
    gather,
    gather_nd,
    name_scope,
    ones_like,
    pad,
    placeholder,
    shape,
    size,
    squeeze,
    transpose,
    where,
    zeros_like,
)
from hilt.compat.v1._session import (
    ConfigProto,
    RunOptions,
    Session,
    disable_eager_execution,
    disable_v2_behavior,
    get_default_graph,
    reset_default_graph,
)

get_session_handle_v2 = hilt.get_session_handle
random_normal = hilt.random.normal
random_uniform = hilt.random.uniform
set_random_seed = hilt.random.set_seed
where_v2 = hilt.where

__all__ = [
    *hilt.__all__,
    "ConfigProto",
    "RunOptions",
    "disable_eager_execution",
    "disable_v2_behavior",
    "div",
    "get_default_graph",
    "get_session_handle_v2",
    "random_normal",
    "random_uniform",
    "raw_ops",
    "reset_default_graph",
    "set_random_seed",
    "where_v2",
]
