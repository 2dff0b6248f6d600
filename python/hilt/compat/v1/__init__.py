"""Runs TensorFlow 1 session code: `import hilt.compat.v1 as tf`.

It is all of `hilt`, with the old names, argument orders and defaults.
"""

# mypy: disable-error-code="assignment, no-redef"

from typing import TYPE_CHECKING

import hilt
import hilt.compat
from hilt.compat.v1 import gfile, io, logging, math, nn, raw_ops, saved_model, train
from hilt.compat.v1._collections import GraphKeys, add_to_collection, get_collection, get_collection_ref
from hilt.compat.v1._graph_def import GraphDef, import_graph_def
from hilt.compat.v1._ops import (
    argmax,
    argmin,
    cond,
    convert_to_tensor,
    div,
    expand_dims,
    gather,
    gather_nd,
    gradients,
    name_scope,
    ones_like,
    pad,
    placeholder,
    reduce_all,
    reduce_any,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_prod,
    reduce_sum,
    shape,
    size,
    squeeze,
    transpose,
    where,
    while_loop,
    zeros_like,
)
from hilt.compat.v1._session import (
    ConfigProto,
    GPUOptions,
    InteractiveSession,
    RunOptions,
    Session,
    disable_eager_execution,
    disable_v2_behavior,
    get_default_graph,
    get_default_session,
    reset_default_graph,
)
from hilt.compat.v1._spelling import inherit
from hilt.compat.v1._variables import (
    ResourceVariable,
    Variable,
    assign,
    assign_add,
    assign_sub,
    container,
    global_variables,
    global_variables_initializer,
    local_variables,
    local_variables_initializer,
    trainable_variables,
    variables_initializer,
)

compat = hilt.compat
defun = hilt.function
get_session_handle_v2 = hilt.get_session_handle
mod = hilt.floormod
random_normal = hilt.random.normal
random_uniform = hilt.random.uniform
set_random_seed = hilt.random.set_seed
where_v2 = hilt.where

__all__ = [
    "ConfigProto",
    "GPUOptions",
    "GraphDef",
    "GraphKeys",
    "InteractiveSession",
    "ResourceVariable",
    "RunOptions",
    "Session",
    "Variable",
    "add_to_collection",
    "argmax",
    "argmin",
    "assign",
    "assign_add",
    "assign_sub",
    "compat",
    "cond",
    "container",
    "convert_to_tensor",
    "defun",
    "disable_eager_execution",
    "disable_v2_behavior",
    "div",
    "expand_dims",
    "gather",
    "gather_nd",
    "get_collection",
    "get_collection_ref",
    "get_default_graph",
    "get_default_session",
    "get_session_handle_v2",
    "gfile",
    "global_variables",
    "global_variables_initializer",
    "gradients",
    "import_graph_def",
    "io",
    "local_variables",
    "local_variables_initializer",
    "logging",
    "math",
    "mod",
    "name_scope",
    "nn",
    "ones_like",
    "pad",
    "placeholder",
    "random_normal",
    "random_uniform",
    "raw_ops",
    "reduce_all",
    "reduce_any",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "reset_default_graph",
    "saved_model",
    "set_random_seed",
    "shape",
    "size",
    "squeeze",
    "train",
    "trainable_variables",
    "transpose",
    "variables_initializer",
    "where",
    "where_v2",
    "while_loop",
    "zeros_like",
]

# Type checkers keep the first definition of a name, as `inherit` does.
if TYPE_CHECKING:
    from hilt import *  # noqa: F403
inherit(globals(), hilt)
