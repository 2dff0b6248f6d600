"""The subcommands. Each returns its exit code."""

from __future__ import annotations

import dataclasses
import functools
import glob
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias

import click
import numpy as np

import hilt
from hilt import debug
from hilt._cli import inputs, screen
from hilt._cli.launch import exec_command
from hilt._cli.prompt import Prompt
from hilt.debug import _dump, _explain, _text
from hilt.debug._report import Report, Statistics
from hilt.debug._walk import is_constant, value_of
from hilt.errors import _invalid

_Weights: TypeAlias = Literal["int8", "int4"] | None

_FINDING = 1
_VALUES = """\b
A VALUE is one of:
  frame.npy, all.npz, all.npz:KEY   an array in a file
  16000, '[[1, 2.5]]', '"text"'     JSON
  random, zeros, ones               in the input's own shape
  random:1x576, zeros:2x1x128       in a given one
Random floats are standard normal; random integers are 0 or 1."""

_signature = click.option("--signature", metavar="NAME", help="Use this signature of a SavedModel.")
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hilt", message="hilt %(version)s")
def hilt_command() -> None:
    """Run a model, and see inside it.

    It exits with 0 if all is well, 1 for a finding (a NaN, a divergence, a missing op), and 2 for a failure.
    """


hilt_command.add_command(exec_command)


@dataclasses.dataclass
class Run:
    """A session, with what to fetch and to feed."""

    sess: hilt.Session
    fetches: dict[str, hilt.Tensor]
    feeds: dict[hilt.Tensor, Any]


def _load(model: str, signature: str | None = None, weights: _Weights = None) -> hilt.Graph:
    with screen.working("loading"):
        return hilt.load(model, signature=signature, weights=weights)


def _session(graph: hilt.Graph, device: str) -> hilt.Session:
    """No other thread will use it, so a run that waits for a queue is an error."""
    sess = hilt.Session(graph, device=device)
    sess._run_alone()
    return sess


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


def _require_inputs(job: Run) -> None:
    with debug.Stepper(job.sess, job.fetches, job.feeds) as stepper:
        needed = set(stepper.sorted_nodes())
    listed = "".join(
        f"\n  {_text.printable(key)}: {screen.declared(tensor)}"
        for key, tensor in job.sess.graph.inputs.items()
        if tensor not in job.feeds and tensor.op.name in needed
    )
    if listed:
        raise _invalid(f"give these inputs with -i NAME=VALUE (see --help):{listed}")


def _running(command: Callable[..., int], needs_inputs: bool = True) -> click.Command:
    """Makes a subcommand of a function that takes a `Run`."""

    @hilt_command.command(epilog=_VALUES)
    @click.argument("model")
    @click.option("-i", "--input", "given", multiple=True, metavar="NAME=VALUE", help="Feed any tensor.")
    @click.option("--inputs", "files", multiple=True, metavar="FILE.npz", help="Feed each array by its name.")
    @click.option(
        "-o", "--output", "outputs", multiple=True, metavar="NAME", help="Fetch this, not the outputs."
    )
    @click.option("-d", "--device", default="cpu", show_default=True, metavar="NAME", help="Where to run.")
    @click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="For random inputs.")
    @click.option("--weights", type=click.Choice(["int8", "int4"]), help="Quantise the large matrices.")
    @_signature
    @functools.wraps(command)
    def start(
        model: str,
        given: list[str],
        files: list[str],
        outputs: list[str],
        device: str,
        seed: int,
        weights: _Weights,
        signature: str | None,
        **rest: Any,
    ) -> int:
        graph = _load(model, signature, weights)
        fetches = {name: inputs.find(graph, name) for name in outputs} or graph.outputs
        if not fetches:
            choices = f", or one of {list(graph.signatures)} with --signature" if graph.signatures else ""
            raise _invalid(f"the model names no outputs: choose a tensor with -o{choices}")
        feeds = inputs.feeds(graph, files, given, seed)
        with _session(graph, device) as sess:
            job = Run(sess, fetches, feeds)
            if needs_inputs:
                _require_inputs(job)
            return command(job, **rest)

    return start


@hilt_command.command()
@_json
def devices(as_json: bool) -> int:
    """List this machine's devices."""
    described = {_text.device(name): text for name, text in hilt._native.describe_devices()}
    if as_json:
        screen.as_json([{"name": name, "description": text} for name, text in described.items()])
    else:
        screen.table([("device", "description"), *described.items()])
    return 0


@hilt_command.command()
@click.argument("model")
@_signature
@_json
def inspect(model: str, signature: str | None, as_json: bool) -> int:
    """Show a model's inputs, outputs, size and ops."""
    graph = _load(model, signature)
    ops = graph.get_operations()
    # A saver's ops and those of training are in most TensorFlow files, and stop no run of the outputs.
    wanted = list(graph.outputs.values()) or [
        tensor for each in graph.signatures.values() for tensor in each.outputs.values()
    ]
    missing = graph._missing_for(wanted) if graph._source is None and wanted else graph.unsupported_ops()
    counts = Counter(op.type for op in ops if not is_constant(op) and op.type != "Placeholder")
    weights = [op.outputs[0] for op in ops if is_constant(op)]
    sizes = [(tensor.shape.num_elements() or 0, tensor.dtype.size) for tensor in weights]
    size = {
        "file_bytes": _bytes_on_disk(model),
        "constant_elements": sum(count for count, _ in sizes),
        "constant_bytes": sum(count * width for count, width in sizes),
    }
    ends = {"input": graph.inputs, "output": graph.outputs}
    if as_json:
        described: dict[str, Any] = {
            f"{kind}s": [
                {"name": name, "dtype": tensor.dtype.name, "shape": tensor.shape._dims}
                for name, tensor in tensors.items()
            ]
            for kind, tensors in ends.items()
        }
        described |= {"signatures": list(graph.signatures)} if graph.signatures else {}
        screen.as_json({**described, **size, "ops": dict(counts.most_common()), "missing_ops": missing})
    else:
        rows = [
            (kind, name, screen.declared(tensor))
            for kind, all_ in ends.items()
            for name, tensor in all_.items()
        ]
        rows += [("signature", name, "") for name in graph.signatures]
        screen.table(rows or [("no inputs or outputs",)], header=False)
        screen.say()
        stored = (
            f"{size['constant_elements']:,} constant elements ({_text.byte_count(size['constant_bytes'])})"
        )
        screen.say(
            f"{_text.byte_count(size['file_bytes'])} on disk, {stored}, {_text.count(counts.total(), 'op')}"
        )
        screen.say()
        screen.table(
            [("count", "op"), *((f"{count:,}", name) for name, count in counts.most_common())], right=1
        )
        screen.say()
        screen.say(
            "Hilt lacks:" if missing else "Hilt has all that the outputs need.",
            "bold red" if missing else "green",
        )
        for op in missing:
            screen.say(f"  {op}")
    return _FINDING if missing else 0


@_running
@click.option("--save", metavar="FILE.safetensors", help="Write the results.")
@click.option("--dump", metavar="FILE.safetensors", help="Write every tensor of the run.")
@_json
def run(job: Run, save: str | None, dump: str | None, as_json: bool) -> int:
    """Run a model and show its results."""
    if any(path and path.lower().endswith((".npy", ".npz")) for path in (save, dump)):
        raise _invalid("results are written as safetensors, so give a name such as out.safetensors")
    with screen.working("running"):
        if dump is not None:
            debug.dump(job.sess, job.fetches, job.feeds, dump)
        handles = job.sess.run({name: hilt.keep(tensor) for name, tensor in job.fetches.items()}, job.feeds)
        if save is not None:
            _dump.write(save, handles)
    arrays = {name: value_of(handles[name]) for name in job.fetches}
    if as_json:
        screen.as_json(
            {
                name: None if array is None else {**dataclasses.asdict(Statistics.of(array)), "values": array}
                for name, array in arrays.items()
            }
        )
    else:
        for name, array in arrays.items():
            screen.value(name, array)
    return 0


def _conclude(report: Report | None, otherwise: str, as_json: bool) -> int:
    if as_json:
        screen.as_json({"finding": report and dataclasses.asdict(report)})
    elif report:
        screen.report(report)
    else:
        screen.say(otherwise, "green")
    return _FINDING if report else 0


@_running
@_json
def check(job: Run, as_json: bool) -> int:
    """Find where a NaN or an infinity in the results arose."""
    with screen.working("checking"):
        report = debug.first_nonfinite(job.sess, job.fetches, job.feeds)
    return _conclude(report, "The results are finite.", as_json)


def _reference(against: str, graph: hilt.Graph) -> Any:
    if against == "onnxruntime":
        return against
    if against.lower().endswith(".npz"):
        return inputs.read_named(against)
    if against.lower().endswith(".safetensors"):
        return debug.load_dump(against)
    if os.path.exists(against) or "." in against:
        return _session(_load(against), "cpu")
    try:
        hilt._native.device_name(against)
    except ValueError:
        raise _invalid(f'{against!r} is not "onnxruntime", a device or a file') from None
    return _session(graph, against)


@_running
@click.option(
    "--against",
    required=True,
    metavar="WHAT",
    help="onnxruntime, a device, another model, or arrays in a .npz or .safetensors file.",
)
@click.option("--rtol", type=float, help="The relative error allowed for one op.")
@click.option("--atol", type=float, help="The absolute error allowed for one op.")
@_json
def diff(job: Run, against: str, rtol: float | None, atol: float | None, as_json: bool) -> int:
    """Find the first op whose result differs from a reference's."""
    reference = _reference(against, job.sess.graph)
    with screen.working("comparing"):
        report = debug.first_divergence(job.sess, job.fetches, job.feeds, reference, rtol=rtol, atol=atol)
    return _conclude(report, f"Nothing differs from {against} by more than the tolerance.", as_json)


@_running
@click.option("--top", type=click.IntRange(1), default=15, metavar="N", help="List N kernels, by default 15.")
@click.option("--trace", metavar="FILE.json", help="Write a Chrome trace.")
@_json
def profile(job: Run, top: int, trace: str | None, as_json: bool) -> int:
    """Show the time and the memory of each kernel."""
    with screen.working("timing"):
        timed = debug.profile(job.sess, job.fetches, job.feeds)
    if trace is not None:
        timed.save_trace(trace)
    if as_json:
        screen.as_json({"seconds": timed.seconds, "kernels": list(map(dataclasses.asdict, timed.rows))})
    else:
        screen.table(timed._cells()[: top + 1], right=3)
        shown = f"; the slowest {top} are shown" * (len(timed.rows) > top)
        screen.say(
            f"{_text.duration(timed.seconds)} in {_text.count(len(timed.rows), 'kernel')}{shown}", "bold"
        )
    return 0


@functools.partial(_running, needs_inputs=False)
@_json
def explain(job: Run, as_json: bool) -> int:
    """Show the plan: its kernels, and what was not fused. Inputs may be left out."""
    with screen.working("planning"):
        plan = _explain.explanation(job.sess, job.fetches, job.feeds)
    if as_json:
        screen.as_json(dataclasses.asdict(plan))
    else:
        click.echo(str(plan))
    return 0


@_running
def step(job: Run) -> int:
    """Step through a model at a prompt."""
    with debug.Stepper(job.sess, job.fetches, job.feeds) as stepper:
        Prompt(stepper, job.sess.graph, list(job.fetches.values()), np.random.default_rng(0)).run()
    return 0
