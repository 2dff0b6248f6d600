"""`hilt bench`: a model's speed in Hilt and in onnxruntime, and whether their results agree."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import click
import numpy as np

from hilt import _native
from hilt._cli import inputs, options, screen, timing
from hilt._cli.options import Run
from hilt._graph import dtypes
from hilt._graph.graph import Graph
from hilt._graph.tensor import Tensor
from hilt._graph.values import Array, to_array
from hilt.debug import _text, _tolerance
from hilt.debug._onnxruntime import require_real, typed
from hilt.debug._report import is_float, widened
from hilt.errors import InvalidArgumentError, _invalid

_OURS, _THEIRS = "hilt", "onnxruntime"
_RTOL, _RTOL_OF_HALVES, _ATOL = 1e-3, 2e-2, 1e-6


class _AloneError(Exception):
    """Why onnxruntime is not timed."""


def _make_up_inputs(job: Run) -> None:
    """The user must choose what decides the time: a size such as an image's height, or a setting."""
    random = np.random.default_rng(job.seed)
    for tensor in job.unfed().values():
        if tensor.shape.rank is not None and tensor.dtype not in (dtypes.string, dtypes.resource):
            sizes = tensor.shape.as_list()
            is_setting = not tensor.dtype.is_floating and set(sizes) <= {1}
            if None not in sizes[1:] and not is_setting:
                shape = "x".join(str(1 if size is None else size) for size in sizes)
                job.feeds[tensor] = inputs.made_up(tensor, "random", shape, random)
    job.require_inputs()


def _converted(tensor: Tensor, value: Any) -> Any:
    """An array of the input's own dtype, so that neither engine is timed while it converts one."""
    try:
        return value if tensor.dtype is dtypes.resource else to_array(value, tensor.dtype)[0]
    except InvalidArgumentError as error:
        raise _invalid(f"cannot feed {screen.name_of(tensor)!r}: {error}") from None


def _decoded(value: Any) -> Any:
    is_text = isinstance(value, np.ndarray) and value.dtype == object
    return np.vectorize(bytes.decode, [object])(value) if is_text else value


def _onnxruntime(
    job: Run, names: list[str], feeds: dict[str, Any], threads: int
) -> tuple[str, Callable[[], Any], Any]:
    """Its version, a function that runs the model with its default options, and the results."""
    if job.sess.graph._source is None:
        raise _AloneError("onnxruntime does not read TensorFlow's models")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError as error:
        is_absent = error.name == "onnxruntime"
        cause = "is not installed: pip install onnxruntime" if is_absent else f"cannot be imported: {error}"
        raise _AloneError(f"onnxruntime {cause}") from None
    require_real(onnxruntime)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    try:
        session = onnxruntime.InferenceSession(
            job.sess.graph._source, settings, ["CPUExecutionProvider"], enable_fallback=0
        )
        run = functools.partial(session.run, names, {name: _decoded(value) for name, value in feeds.items()})
        return onnxruntime.__version__, run, run()
    except Exception as error:  # onnxruntime's errors have no base of their own.
        raise _AloneError(f"onnxruntime cannot run it: {str(error).strip()}") from None


def _as_array(value: Any) -> Array:
    array = np.asarray(value)
    return to_array(value, dtypes.string)[0] if array.dtype.kind in "OSU" else array


def _default_rtol(graph: Graph) -> float:
    """A model of 16-bit floats often gives its results in 32 bits."""
    kinds = {tensor.dtype for op in graph.get_operations() for tensor in op.outputs}
    return _RTOL_OF_HALVES if kinds & {dtypes.float16, dtypes.bfloat16} else _RTOL


def _errors(ours: Any, theirs: Any, rtol: float, atol: float | None) -> Iterator[tuple[float, bool]]:
    """For each array in a result, its largest error, and whether all its errors are allowed."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        ours, theirs = list(ours.values()), [theirs[key] for key in ours]
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for pair in zip(ours, theirs, strict=True):
            yield from _errors(*pair, rtol, atol)
    elif any(value is None or isinstance(value, list | dict) for value in (ours, theirs)):
        yield (0.0, True) if ours is theirs else (math.inf, False)
    elif (actual := _as_array(ours)).shape != (expected := _as_array(theirs)).shape:
        yield math.inf, False
    else:
        with np.errstate(all="ignore"):
            errors, bound = _tolerance.errors(actual, expected), 0.0
            if is_float(expected):
                sizes = np.nan_to_num(np.abs(widened(expected), dtype=np.float64), nan=0, posinf=0)
                # An element near zero has the rounding errors of the others.
                bound = rtol * sizes + (_ATOL + rtol * _tolerance.scale(expected) if atol is None else atol)
        yield float(errors.max(initial=0)), bool(np.all(errors <= bound))


def _compared(ours: Any, theirs: Any, rtol: float, atol: float | None) -> dict[str, Any]:
    found = list(_errors(ours, theirs, rtol, atol))
    return {
        "agree": all(is_allowed for _, is_allowed in found),
        "largest_error": max((error for error, _ in found), default=0.0),
    }


def _show(job: Run, report: dict[str, Any]) -> None:
    fed = [("input", each["name"], f"{each['dtype']} {each['shape']}") for each in report["inputs"]]
    if fed:
        screen.table(fed, header=False)
        screen.say()
    rows: list[tuple[str, ...]] = [("median", "best round", "worst round", "runs", "engine")]
    for name, engine in report["engines"].items():
        times = map(_text.duration, [engine["seconds"], min(engine["rounds"]), max(engine["rounds"])])
        rows.append((*times, f"{engine['runs']:,}", f"{name} {engine['version']} on {engine['device']}"))
    screen.table(rows, right=4)
    screen.say()
    threads = _text.count(report["threads"], "thread")
    if report["skipped"]:
        screen.say(f"Hilt ran alone, on {threads}, as {report['skipped']}")
        return
    screen.say(f"Hilt is {report['speedup']:.2f} times as fast as onnxruntime, on {threads} each.", "bold")
    ours, theirs = (engine["rounds"] for engine in report["engines"].values())
    if min(ours) <= max(theirs) and min(theirs) <= max(ours):
        screen.say("Their rounds overlap, so the difference may be noise.")
    if report["agree"]:
        largest = max(output["largest_error"] for output in report["outputs"].values())
        screen.say(f"The results agree: they differ by at most {largest:.2g}.", "green")
        return
    screen.say("The results differ.", "bold red")
    for name, output in report["outputs"].items():
        if not output["agree"]:
            error = output["largest_error"]
            how = (
                f"by up to {error:.2g}"
                if math.isfinite(error)
                else "in shape, in text, or in NaNs or infinities"
            )
            screen.say(f"  {name}: {how}")
    if job.weights:
        screen.say(f"Only Hilt's weights are rounded to {job.weights}; --rtol and --atol can allow for that.")
        return
    if any("Quantize" in op.type for op in job.sess.graph.get_operations()):
        screen.say("The model rounds its own values to integers, which magnifies the least difference.")
    screen.say("`hilt diff --against onnxruntime` checks it op by op.")


def _finite(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter(f"{value} is not a finite number of at least 0.")
    return value


_number = functools.partial(click.option, type=float, callback=_finite, metavar="X")


@functools.partial(options.running, needs_inputs=False)
@_number("--seconds", default=2.0, help="Time each engine for about this long, by default 2.")
@_number("--rtol", help="The relative error allowed: 0.001, or 0.02 with 16-bit floats.")
@_number("--atol", help="The absolute error allowed: 1e-6, plus rtol of a typical element.")
@options.as_json
def bench(job: Run, seconds: float, rtol: float | None, atol: float | None, as_json: bool) -> int:
    """Time a model, beside onnxruntime if that is installed.

    Both get the same inputs and number of threads, and onnxruntime runs on the CPU with its default options.
    They take turns for 7 rounds. Each round waits until the other's threads are idle, warms up, and takes the
    median time of a run; the median round is reported. A TensorFlow model is timed in Hilt alone.

    An input that you leave out is random, if no size of it is open but the first, which is then 1. A single
    integer or truth value, such as a sample rate, must be given. The status is 1 if the results differ.
    """
    from hilt import __version__

    _make_up_inputs(job)
    # Hilt uses no more threads than there are cores, so neither may onnxruntime.
    threads = min(job.threads or _native.cores(), _native.cores())
    names = [tensor.name for tensor in job.fetches.values()]
    feeds = {tensor.name: _converted(tensor, value) for tensor, value in job.feeds.items()}
    engines: dict[str, Callable[[], Any]] = {_OURS: functools.partial(job.sess.run, names, feeds)}
    about = {_OURS: {"version": __version__, "device": job.device}}
    outputs, skipped = {}, None
    with screen.working("warming up"):
        ours = engines[_OURS]()
        try:
            version, engines[_THEIRS], theirs = _onnxruntime(job, names, feeds, threads)
        except _AloneError as error:
            skipped = str(error)
        else:
            rtol = _default_rtol(job.sess.graph) if rtol is None else rtol
            about[_THEIRS] = {"version": version, "device": "cpu"}
            for (name, tensor), actual, expected in zip(job.fetches.items(), ours, theirs, strict=True):
                outputs[name] = _compared(actual, typed(expected, tensor), rtol, atol)
    with screen.working("timing", animated=False):
        times = timing.alternate(engines, seconds)
    report = {
        "threads": threads,
        "inputs": [
            {
                "name": screen.name_of(tensor),
                "dtype": tensor.dtype.name,
                "shape": list(np.shape(feeds[tensor.name])),
            }
            for tensor in job.feeds
        ],
        "engines": {name: about[name] | dataclasses.asdict(times[name]) for name in engines},
        "skipped": skipped,
        "speedup": None if skipped else times[_THEIRS].seconds / times[_OURS].seconds,
        "agree": None if skipped else all(output["agree"] for output in outputs.values()),
        "outputs": outputs,
    }
    if as_json:
        screen.as_json(report)
    else:
        _show(job, report)
    return options.FINDING if report["agree"] is False else 0
