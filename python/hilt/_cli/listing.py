"""The subcommands that run nothing: `devices` and `inspect`."""

from __future__ import annotations

import glob
import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

import click

import hilt
from hilt._cli import options, screen
from hilt._graph import dtypes
from hilt.debug import _text
from hilt.debug._walk import is_constant

# A value may be a whole vocabulary.
_MOST_CHARACTERS = 200
# Hilt reads and writes checkpoints without them.
_SAVER_OPS = ("SaveV2", "RestoreV2", "MergeV2Checkpoints", "ShardedFilename")


@click.command()
@options.as_json
def devices(as_json: bool) -> int:
    """List this machine's devices."""
    described = {_text.device(name): text for name, text in hilt._native.describe_devices()}
    if as_json:
        screen.as_json([{"name": name, "description": text} for name, text in described.items()])
    else:
        screen.table([("device", "description"), *described.items()])
    return 0


def _bytes_on_disk(model: str) -> int:
    """Of a file, a folder, or the files of a checkpoint's prefix."""
    path = Path(model)
    files = (
        [path]
        if path.is_file()
        else path.rglob("*")
        if path.is_dir()
        else glob.glob(f"{glob.escape(model)}.*")
    )
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file))


def _missing_ops(graph: hilt.Graph) -> list[str]:
    # A saver's ops and those of training are in most TensorFlow files, and stop no run of the outputs.
    wanted = list(graph.outputs.values()) or [
        tensor for each in graph.signatures.values() for tensor in each.outputs.values()
    ]
    if graph._source is not None:
        return graph.unsupported_ops()
    return (
        graph._missing_for(wanted)
        if wanted
        else [op for op in graph.unsupported_ops() if op not in _SAVER_OPS]
    )


def _variables(graph: hilt.Graph) -> list[tuple[int, int]]:
    """The elements of each, and the bytes of one. A shape that the graph leaves open counts as empty."""
    held = [holds for file in graph._files for _, _, holds, _ in file.native.variables()]
    return [
        (0 if dims is None else math.prod(max(size, 0) for size in dims), dtypes.from_code(code).size)
        for code, dims in held
    ]


def _end(name: str, tensor: hilt.Tensor) -> dict[str, Any]:
    shape, names = tensor.shape._dims, screen.size_names(tensor)
    return {"name": name, "dtype": tensor.dtype.name, "shape": shape, "size_names": names}


def _describe(model: str, graph: hilt.Graph) -> dict[str, Any]:
    ops = graph.get_operations()
    counts = Counter(op.type for op in ops if not is_constant(op) and op.type != "Placeholder")
    constants = [op.outputs[0] for op in ops if is_constant(op)]
    stored = {
        "constant": [(tensor.shape.num_elements() or 0, tensor.dtype.size) for tensor in constants],
        "variable": _variables(graph),
    }
    described: dict[str, Any] = {
        "inputs": [_end(*end) for end in graph.inputs.items()],
        "outputs": [_end(*end) for end in graph.outputs.items()],
        **({"signatures": list(graph.signatures)} if graph.signatures else {}),
        "metadata": graph.metadata,
        "file_bytes": _bytes_on_disk(model),
    }
    for kind, sizes in stored.items():
        described[f"{kind}_elements"] = sum(count for count, _ in sizes)
        described[f"{kind}_bytes"] = sum(count * width for count, width in sizes)
    return {**described, "ops": dict(counts.most_common()), "missing_ops": _missing_ops(graph)}


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}... (--json has it all)"


def _show(graph: hilt.Graph, described: dict[str, Any]) -> None:
    ends = {"input": graph.inputs, "output": graph.outputs}
    rows = [
        (kind, name, screen.declared(tensor)) for kind, all_ in ends.items() for name, tensor in all_.items()
    ]
    rows += [("signature", name, "") for name in graph.signatures]
    screen.table(rows or [("no inputs or outputs",)], header=False)
    screen.say()
    if graph.metadata:
        notes = [(_shortened(key), _shortened(value)) for key, value in graph.metadata.items()]
        screen.table([("metadata", "value"), *notes])
        screen.say()
    sizes = [f"{_text.byte_count(described['file_bytes'])} on disk"]
    sizes += [
        f"{_text.count(count, f'{kind} element')} ({_text.byte_count(described[f'{kind}_bytes'])})"
        for kind in ("constant", "variable")
        if (count := described[f"{kind}_elements"]) or kind == "constant"
    ]
    counts, missing = described["ops"], described["missing_ops"]
    screen.say(", ".join(sizes))
    total, computing = graph._node_count(), sum(counts.values())
    screen.say(
        f"{_text.count(total, 'op')}: {total - computing:,} for inputs and constants, and {computing:,} below"
    )
    screen.say()
    screen.table([("count", "op"), *((f"{count:,}", name) for name, count in counts.items())], right=1)
    screen.say()
    screen.say(
        "Hilt lacks:" if missing else "Hilt has all that the outputs need.",
        "bold red" if missing else "green",
    )
    for op in missing:
        screen.say(f"  {op}")


@click.command()
@click.argument("model")
@options.signature
@options.as_json
def inspect(model: str, signature: str | None, as_json: bool) -> int:
    """Show a model's inputs, outputs, metadata, size and ops.

    A size that the model leaves open is shown by its name, or as ? if it has none. The status is 1 if Hilt
    lacks an op.
    """
    graph = options.load(model, signature)
    with screen.working("counting"):
        described = _describe(model, graph)
    if as_json:
        screen.as_json(described)
    else:
        _show(graph, described)
    return options.FINDING if described["missing_ops"] else 0
