"""Values that are typed on the command line, or named there."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from hilt._cli import arrays, screen
from hilt._graph import dtypes
from hilt._graph.graph import Graph
from hilt._graph.tensor import Tensor
from hilt._graph.values import Array
from hilt.errors import InvalidArgumentError, _invalid

_MADE_UP = re.compile(r"(random|zeros|ones)(?::(.*))?", re.DOTALL)
_FILE = re.compile(r"(.*\.np[yz])(?::(.*))?", re.DOTALL | re.IGNORECASE)


def find(graph: Graph, name: str) -> Tensor:
    """Returns the tensor called `name` in the signature or the graph, or raises with the nearest names."""
    if (end := graph.inputs.get(name, graph.outputs.get(name))) is not None:
        return end
    name = name.encode(errors="replace").decode()
    # In TensorFlow, an op's name stands for its first output.
    is_op = graph._source is None and graph._find_node(name) is not None
    try:
        return graph._tensor(graph._find_tensor(f"{name}:0" if is_op else name))
    except InvalidArgumentError:
        keys = [*graph.inputs, *graph.outputs] if graph.signatures else []
        if near := difflib.get_close_matches(name, keys, 1, 0.8):
            raise _invalid(f"the signature has no key {name!r}; did you mean {near[0]!r}?") from None
        raise


def find_result(graph: Graph, name: str) -> Tensor:
    """As `find`, but a key that a signature has for both an input and an output means the output."""
    return graph.outputs[name] if name in graph.outputs else find(graph, name)


def made_up(tensor: Tensor, kind: str, sizes: str | None, random: np.random.Generator) -> Array:
    """Returns an array that is `random`, `zeros` or `ones`, of the `sizes` or of the tensor's own shape."""
    name = screen.name_of(tensor)
    if sizes is None and not tensor.shape.is_fully_defined():
        example = "x".join(
            str(size or 1) for size in (tensor.shape.as_list() if tensor.shape.rank else [2, 3])
        )
        raise _invalid(f"{name!r} is {screen.declared(tensor)}, so give a shape, as in {kind}:{example}")
    if sizes and not re.fullmatch(r"[0-9]{1,18}([x,][0-9]{1,18})*", sizes):
        raise _invalid(f"{sizes!r} is not a shape such as 1x576")
    if tensor.dtype in (dtypes.string, dtypes.resource):
        raise _invalid(f"{name!r} is of dtype {tensor.dtype.name}, so it cannot be {kind}")
    shape: Any = (
        tensor.shape.as_list() if sizes is None else [int(size) for size in re.findall("[0-9]+", sizes)]
    )
    try:
        if kind != "random":
            return np.full(shape, kind == "ones", tensor.dtype.as_numpy_dtype)
        drawn = random.standard_normal(shape) if tensor.dtype.is_floating else random.integers(2, size=shape)
        return np.asarray(drawn).astype(tensor.dtype.as_numpy_dtype)
    except (ValueError, MemoryError) as error:
        raise _invalid(f"cannot make {name!r} of shape {shape}: {error}") from None


def _value(tensor: Tensor, text: str, random: np.random.Generator) -> Any:
    if match := _MADE_UP.fullmatch(text):
        return made_up(tensor, match[1], match[2], random)
    name = screen.name_of(tensor)
    if match := _FILE.fullmatch(text):
        return arrays.read_one(match[1], match[2], name, tensor.name)
    try:
        return json.loads({"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(text, text))
    except (ValueError, RecursionError):
        example = '["some text"]' if tensor.dtype is dtypes.string else "[1, 2.5]"
        raise _invalid(
            f"{text!r} is no value for {name!r}: expected a .npy or .npz file, JSON such as "
            f"{example}, or random, zeros or ones"
        ) from None


def assignment(graph: Graph, text: str, random: np.random.Generator) -> tuple[Tensor, Any]:
    """Returns the two sides of `NAME=VALUE`, either of which may hold further equals signs."""
    splits = [match.start() for match in re.finditer("=", text)]
    if not splits:
        raise _invalid(f"expected NAME=VALUE, but got {text!r}")
    errors = []
    for split in splits:
        try:
            tensor = find(graph, text[:split])
        except ValueError as error:
            errors.append(error)
        else:
            return tensor, _value(tensor, text[split + 1 :], random)
    raise errors[0]


def feeds(graph: Graph, files: Iterable[str], assignments: Iterable[str], seed: int) -> dict[Tensor, Any]:
    """Returns the arrays of the `files`, and over those the `assignments`."""
    random = np.random.default_rng(seed)
    named = (item for path in files for item in arrays.read_named(path).items())
    stored = {find(graph, name): array for name, array in named if array is not None}
    return stored | dict(assignment(graph, text, random) for text in assignments)
