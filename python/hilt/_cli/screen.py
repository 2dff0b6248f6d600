"""Output: styled and wrapped in a terminal, and plain in a pipe. No text is ever read as markup."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from hilt._graph.description import DeclaredShape
from hilt._graph.graph import Graph
from hilt._graph.tensor import Tensor
from hilt._graph.values import Array
from hilt.debug import _text, _walk
from hilt.debug._report import Report, Statistics, is_float, widened
from hilt.debug._text import printable


def say(text: str = "", style: str = "") -> None:
    """Prints one line."""
    if sys.stdout.isatty():
        Console().print(Text(printable(text), style))
    else:
        print(printable(text))


def complain(kind: str, message: str) -> None:
    """Prints a warning or an error, whose own line breaks stay."""
    print(f"{kind}:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def table(rows: Sequence[Sequence[str]], right: int = 0, header: bool = True) -> None:
    """Prints columns, of which the first `right` are aligned to the right."""
    if not sys.stdout.isatty():
        print(_text.table(rows, right))
        return
    columns = [
        Column(title, justify="right" if index < right else "left", overflow="fold", no_wrap=index < right)
        for index, title in enumerate(rows[0] if header else [""] * len(rows[0]))
    ]
    grid = Table(*columns, box=None, pad_edge=False, show_header=header)
    for row in rows[header:]:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    Console().print(grid)


@functools.lru_cache(1)
def _declared_shapes(graph: Graph) -> dict[str, DeclaredShape]:
    return graph.declared_shapes


def size_names(tensor: Tensor) -> list[str | None] | None:
    """The name that an ONNX file gives each axis of an input or an output, if it gives one."""
    if tensor.shape.rank is None:
        return None
    sizes = _declared_shapes(tensor.graph).get(tensor.name) or ()
    names = [size if isinstance(size, str) else None for size in sizes]
    return names if len(names) == tensor.shape.rank else [None] * tensor.shape.rank


def declared(tensor: Tensor) -> str:
    """A tensor's dtype and shape, before any run."""
    if tensor.shape.rank is None:
        return f"{tensor.dtype.name} of any shape"
    axes = zip(tensor.shape.as_list(), size_names(tensor) or (), strict=True)
    sizes = (printable(name or "?") if size is None else str(size) for size, name in axes)
    return f"{tensor.dtype.name} [{', '.join(sizes)}]"


def name_of(tensor: Tensor) -> str:
    """The name that `hilt inspect` lists an input or an output by, which for a SavedModel is its key."""
    ends = (*tensor.graph.inputs.items(), *tensor.graph.outputs.items())
    return next((key for key, end in ends if end is tensor), tensor.name)


def _quoted(string: bytes) -> str:
    """As text if it is UTF-8, and otherwise as bytes."""
    try:
        return repr(string.decode())
    except UnicodeDecodeError:
        return repr(string)


def value(name: str, array: Array | None, most: int = 24) -> None:
    """Prints a tensor's statistics, and its elements, or only its corners if it has more than `most`."""
    say(name, "bold")
    say(f"  {'resource' if array is None else Statistics.of(array)}")
    if array is not None and (array.size > 1 or array.dtype == object):
        formatter: Any = {"object": _quoted}
        text = np.array2string(widened(array), 76, 5, formatter=formatter, threshold=most, edgeitems=2)
        for line in text.splitlines():
            say(f"  {line}".rstrip())


def report(found: Report) -> None:
    """Prints a finding."""
    say(found.reason, "bold red")
    table([(f"  {label}", text) for label, text in found._rows()], header=False)


def _jsonable(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return _jsonable(widened(item).tolist() if is_float(item) else item.tolist())
    if isinstance(item, dict):
        return {key: _jsonable(member) for key, member in item.items()}
    if isinstance(item, list | tuple):
        return [_jsonable(member) for member in item]
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def as_json(document: Any) -> None:
    """Prints strict JSON, in which numbers that are not finite are `"nan"`, `"inf"` and `"-inf"`."""
    print(json.dumps(_jsonable(document)))


@contextlib.contextmanager
def working(what: str, animated: bool = True) -> Iterator[None]:
    """Shows progress on standard error, if that is a terminal, and clears it afterwards.

    Unless it is `animated`, it is drawn only when there is progress, and no thread disturbs the work.
    """
    if not sys.stderr.isatty():
        yield
        return
    columns = SpinnerColumn(), TextColumn(what), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, auto_refresh=animated, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(what, total=None)
        token = _walk.progress.set(
            lambda done, total: bar.update(task, completed=done, total=total, refresh=not animated)
        )
        try:
            yield
        finally:
            _walk.progress.reset(token)
