"""What a run would do, kernel by kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hilt._runtime.session import Session
from hilt.debug import _text
from hilt.debug._walk import check_session


@dataclass(frozen=True)
class PlannedKernel:
    """A kernel or other work of a plan, for the `nodes` that were fused into it.

    `operands` and `result` have the sizes of this run, and `sizes` those of the result in every run. `depth`
    counts the loops and branches around it, each of which has a heading with no launches.
    """

    name: str
    nodes: tuple[str, ...]
    device: str
    operands: tuple[str, ...]
    result: str
    sizes: str
    launches: int
    depth: int


@dataclass(frozen=True)
class Refusal:
    """A `fusion` that nearly matched, ending at `node`."""

    fusion: str
    node: str
    reason: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """A plan's `kernels` in order, its `refusals`, and those of the feeds' `sizes` that may vary."""

    kernels: tuple[PlannedKernel, ...]
    refusals: tuple[Refusal, ...]
    sizes: dict[str, int]

    def _work(self) -> list[PlannedKernel]:
        return [kernel for kernel in self.kernels if kernel.launches]

    def __repr__(self) -> str:
        kernels, refusals = (
            _text.count(len(self._work()), "kernel"),
            _text.count(len(self.refusals), "refusal"),
        )
        return f"<hilt.debug explanation of {kernels}, with {refusals}>"

    def __str__(self) -> str:
        lines = [", ".join(f"{name} = {size}" for name, size in self.sizes.items()), ""] if self.sizes else []
        has_devices = len({kernel.device for kernel in self.kernels}) > 1
        for kernel in self.kernels:
            indent = "    " * kernel.depth
            times = f", in {kernel.launches} launches" * (kernel.launches > 1)
            lines.append(f"{indent}{kernel.name}{f' on {kernel.device}' * has_devices}{times}")
            general = f", in general {kernel.sizes}" * bool(
                kernel.sizes and not kernel.result.endswith(kernel.sizes)
            )
            lines += [f"{indent}  ops    {' '.join(kernel.nodes)}"] * bool(kernel.nodes)
            lines += [f"{indent}  reads  {', '.join(kernel.operands)}"] * bool(kernel.operands)
            lines += [f"{indent}  gives  {kernel.result}{general}"] * bool(kernel.result)
        lines += ["", "Not fused:"] * bool(self.refusals)
        lines += [f'  {each.fusion} at "{each.node}": {each.reason}' for each in self.refusals]
        work = self._work()
        counts = Counter(kernel.name.split(",")[0] for kernel in work).most_common(5)
        commonest = ", ".join(f"{count} {name}" for name, count in counts) if len(work) > 5 else ""
        lines += [""] * bool(lines) + [_text.count(len(work), "kernel") + f" ({commonest})" * bool(commonest)]
        return "\n".join(map(_text.printable, lines))


def explanation(sess: Session, fetches: Any, feed_dict: Mapping[Any, Any] | None) -> Explanation:
    check_session(sess)
    sizes, kernels, refusals = sess._explain(fetches, feed_dict)
    return Explanation(
        tuple(
            PlannedKernel(name, tuple(nodes), _text.device(device), tuple(operands), *rest)
            for name, nodes, device, operands, rest in kernels
        ),
        tuple(Refusal(*refusal) for refusal in refusals),
        dict(sizes),
    )


def explain(sess: Session, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Explanation:
    """Prints a run's plan: each kernel with its ops and sizes, and why any near fusion was refused.

    Nothing is run. An input that is not fed has the sizes that the graph declares. The result has the same
    as `.kernels`, `.refusals` and `.sizes`.
    """
    plan = explanation(sess, fetches, feed_dict)
    print(plan)
    return plan
