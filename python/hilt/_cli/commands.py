"""The subcommands that run a model under the debugger. Each returns its exit code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from typing import Any

import click
import numpy as np

import hilt
from hilt import debug
from hilt._cli import arrays, options, screen
from hilt._cli.options import FAILURE, FINDING, Run, running
from hilt._cli.prompt import Prompt
from hilt.debug import _dump, _explain, _text
from hilt.debug._report import Report, Statistics
from hilt.debug._walk import value_of
from hilt.errors import NotFoundError, _invalid

_KERNELS_SHOWN = 15


@running
@click.option("--save", metavar="FILE.safetensors", help="Write the results.")
@click.option("--dump", metavar="FILE.safetensors", help="Write every tensor of the run.")
@options.as_json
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
        results = {name: value_of(handles[name]) for name in job.fetches}
    if as_json:
        screen.as_json(
            {
                name: None if array is None else {**dataclasses.asdict(Statistics.of(array)), "values": array}
                for name, array in results.items()
            }
        )
    else:
        for name, array in results.items():
            screen.value(name, array)
    return 0


def _conclude(report: Report | None, otherwise: str, as_json: bool) -> int:
    if as_json:
        screen.as_json({"finding": report and dataclasses.asdict(report)})
    elif report:
        screen.report(report)
    else:
        screen.say(otherwise, "green")
    return FINDING if report else 0


@running
@options.as_json
def check(job: Run, as_json: bool) -> int:
    """Find where a NaN or an infinity in the results arose."""
    with screen.working("checking"):
        report = debug.first_nonfinite(job.sess, job.fetches, job.feeds)
    return _conclude(report, "The results are finite.", as_json)


def _reference(against: str, job: Run) -> Any:
    """A file is told by what it holds, whatever its name."""
    if against == "onnxruntime":
        return against
    if not os.path.isfile(against):
        with contextlib.suppress(ValueError):
            hilt._native.device_name(against)
            return options.session(job.sess.graph, against, job.threads)
    elif arrays.format_of(against) == "npy" and len(job.fetches) == 1:
        (fetch,) = job.fetches.values()
        return {fetch.name: arrays.read_one(against, None, fetch.name)}
    elif arrays.format_of(against):
        with screen.working("reading"):
            stored = arrays.read_named(against)
        # `hilt run --save` writes a SavedModel's results under the keys of its signature.
        keyed = job.sess.graph.inputs | job.sess.graph.outputs
        return {keyed[name].name if name in keyed else name: array for name, array in stored.items()}
    try:
        return options.session(options.load(against), "cpu", job.threads)
    except NotFoundError:
        if os.path.exists(against) or "." in against:
            raise
        raise _invalid(f'{against!r} is not "onnxruntime", a device or a file') from None


@running
@click.option(
    "--against",
    required=True,
    metavar="WHAT",
    help="onnxruntime, a device, another model, or a numpy or safetensors file of arrays.",
)
@click.option("--rtol", type=float, help="The relative error allowed for one op.")
@click.option("--atol", type=float, help="The absolute error allowed for one op.")
@options.as_json
def diff(job: Run, against: str, rtol: float | None, atol: float | None, as_json: bool) -> int:
    """Find the first op whose result differs from a reference's.

    A file is told by its content, whatever its name. Arrays are matched with tensors by name, or by their
    keys in the signature; a lone .npy array is compared with the only output, or the one chosen with -o.
    """
    reference = _reference(against, job)
    with screen.working("comparing"):
        report = debug.first_divergence(job.sess, job.fetches, job.feeds, reference, rtol=rtol, atol=atol)
    return _conclude(report, f"Nothing differs from {against} by more than the tolerance.", as_json)


@running
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="N",
    help="List the N slowest kernels; by default 15, or in JSON all.",
)
@click.option("--trace", metavar="FILE.json", help="Write a Chrome trace.")
@options.as_json
def profile(job: Run, top: int | None, trace: str | None, as_json: bool) -> int:
    """Show the time and the memory of each kernel."""
    with screen.working("timing"):
        timed = debug.profile(job.sess, job.fetches, job.feeds)
    if trace is not None:
        timed.save_trace(trace)
    if as_json:
        kernels = list(map(dataclasses.asdict, timed.rows[:top]))
        screen.as_json({"seconds": timed.seconds, "kernel_count": len(timed.rows), "kernels": kernels})
    else:
        top = top or _KERNELS_SHOWN
        screen.table(timed._cells()[: top + 1], right=3)
        shown = f"; the slowest {top} are shown" * (len(timed.rows) > top)
        screen.say(
            f"{_text.duration(timed.seconds)} in {_text.count(len(timed.rows), 'kernel')}{shown}", "bold"
        )
    return 0


@functools.partial(running, needs_inputs=False)
@options.as_json
def explain(job: Run, as_json: bool) -> int:
    """Show the plan: its kernels, and what was not fused. Inputs may be left out."""
    with screen.working("planning"):
        plan = _explain.explanation(job.sess, job.fetches, job.feeds)
    if as_json:
        screen.as_json(dataclasses.asdict(plan))
    else:
        click.echo(str(plan))
    return 0


@running
def step(job: Run) -> int:
    """Step through a model at a prompt.

    Commands may be piped in, one a line. If any of those fails, the rest still run, and the status is 2.
    """
    with debug.Stepper(job.sess, job.fetches, job.feeds) as stepper:
        prompt = Prompt(stepper, job.sess.graph, job.fetches, np.random.default_rng(job.seed))
        return 0 if prompt.run() else FAILURE
