"""The options that subcommands share, and the run that they describe."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import click

import hilt
from hilt import debug
from hilt._cli import inputs, screen
from hilt.debug import _text
from hilt.errors import InvalidArgumentError, _invalid

_Weights: TypeAlias = Literal["int8", "int4"] | None

FINDING, FAILURE = 1, 2
_VALUES = """\b
A VALUE is one of:
  frame.npy, all.npz, all.npz:KEY   an array in a file
  16000, '[[1, 2.5]]', '"text"'     JSON
  random, zeros, ones               in the input's own shape
  random:1x576, zeros:2x1x128       in a given one
Random floats are standard normal; random integers are 0 or 1."""

signature = click.option("--signature", metavar="NAME", help="Use this signature of a SavedModel.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document, even for an error.")


@dataclasses.dataclass
class Run:
    """A session, with what to fetch and to feed, and the options that it was made with."""

    sess: hilt.Session
    fetches: dict[str, hilt.Tensor]
    feeds: dict[hilt.Tensor, Any]
    device: str
    threads: int | None
    seed: int
    weights: _Weights

    def unfed(self) -> dict[str, hilt.Tensor]:
        """Returns the inputs that the fetches need, and that have no value."""
        with screen.working("planning"), debug.Stepper(self.sess, self.fetches, self.feeds) as stepper:
            needed = set(stepper.sorted_nodes())
        ends = self.sess.graph.inputs.items()
        return {key: tensor for key, tensor in ends if tensor not in self.feeds and tensor.op.name in needed}

    def require_inputs(self) -> None:
        """Raises an error that lists the inputs without a value, if there are any."""
        listed = "".join(
            f"\n  {_text.printable(key)}: {screen.declared(tensor)}" for key, tensor in self.unfed().items()
        )
        if listed:
            raise _invalid(f"give these inputs with -i NAME=VALUE (see --help):{listed}")


def load(model: str, signature: str | None = None, weights: _Weights = None) -> hilt.Graph:
    with screen.working("loading"):
        return hilt.load(model, signature=signature, weights=weights)


def session(graph: hilt.Graph, device: str, threads: int | None) -> hilt.Session:
    """No other thread will use it, so a run that waits for a queue is an error."""
    with screen.working("starting"):
        sess = hilt.Session(graph, device=device, threads=threads)
    sess._run_alone()
    return sess


@contextlib.contextmanager
def _naming_feeds_by_key(graph: hilt.Graph) -> Iterator[None]:
    """A user knows a SavedModel's inputs by their keys, and a session by their tensors' names."""
    try:
        yield
    except InvalidArgumentError as error:
        for key, tensor in graph.inputs.items():
            if key != tensor.name and error.message.startswith(f'cannot feed "{tensor.name}"'):
                raise type(error)(None, None, f"input {key!r}: {error.message}") from None
        raise


def running(command: Callable[..., int], needs_inputs: bool = True) -> click.Command:
    """Makes a subcommand of a function that takes a `Run`."""

    @click.command(epilog=_VALUES)
    @click.argument("model")
    @click.option("-i", "--input", "given", multiple=True, metavar="NAME=VALUE", help="Feed any tensor.")
    @click.option(
        "--inputs",
        "files",
        multiple=True,
        metavar="FILE",
        help="Feed each array of a .npz or safetensors file by its name.",
    )
    @click.option(
        "-o", "--output", "outputs", multiple=True, metavar="NAME", help="Fetch this, not the outputs."
    )
    @click.option("-d", "--device", default="cpu", show_default=True, metavar="NAME", help="Where to run.")
    @click.option(
        "--threads",
        type=click.IntRange(1, 65536),
        metavar="N",
        help="Use at most N threads, by default one a core.",
    )
    @click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="For random inputs.")
    @click.option("--weights", type=click.Choice(["int8", "int4"]), help="Quantise the large matrices.")
    @signature
    @functools.wraps(command)
    def start(
        model: str,
        given: list[str],
        files: list[str],
        outputs: list[str],
        device: str,
        threads: int | None,
        seed: int,
        weights: _Weights,
        signature: str | None,
        **rest: Any,
    ) -> int:
        graph = load(model, signature, weights)
        fetches = {name: inputs.find_result(graph, name) for name in outputs} or graph.outputs
        if not fetches:
            choices = f", or one of {list(graph.signatures)} with --signature" if graph.signatures else ""
            raise _invalid(f"the model names no outputs: choose a tensor with -o{choices}")
        with screen.working("reading inputs"):
            feeds = inputs.feeds(graph, files, given, seed)
        with session(graph, device, threads) as sess:
            job = Run(sess, fetches, feeds, device, threads, seed, weights)
            with _naming_feeds_by_key(graph):
                if needs_inputs:
                    job.require_inputs()
                return command(job, **rest)

    return start
