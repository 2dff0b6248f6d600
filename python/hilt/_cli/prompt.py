"""The prompt of `hilt step`. Each `do_` method is a command, and its docstring is its help."""

from __future__ import annotations

import cmd
import contextlib
import io
import re
import sys
from typing import Any

import numpy as np

from hilt._cli import inputs, screen
from hilt._graph.graph import Graph, Operation
from hilt._graph.tensor import Tensor
from hilt._graph.values import Array
from hilt.debug import Stepper
from hilt.debug._report import Statistics
from hilt.debug._text import printable
from hilt.debug._walk import is_constant, value_of
from hilt.errors import OpError, _invalid

_COMMANDS = ("step", "cont", "print", "info", "list", "set", "unset", "help", "quit")
_SHORT = {"s": "step", "c": "cont", "p": "print", "i": "info", "l": "list", "q": "quit", "exit": "quit"}


class Prompt(cmd.Cmd):
    """Reads commands until `quit` or the end of the input."""

    def __init__(
        self, stepper: Stepper, graph: Graph, fetches: dict[str, Tensor], random: np.random.Generator
    ) -> None:
        super().__init__()
        self.prompt = "(hilt) " if sys.stdin.isatty() else ""
        self._stepper, self._graph, self._fetches, self._random = stepper, graph, fetches, random
        ops = [graph.get_operation_by_name(name) for name in stepper.sorted_nodes()]
        # Names are typed as they are shown.
        self._tensors = {printable(tensor.name): tensor for op in ops for tensor in op.outputs}
        # A node stands for its first output.
        self._named = {printable(op.name): op.outputs[0] for op in ops if op.outputs} | self._tensors
        self._last: Operation | None = None
        self._has_failed = False

    def run(self) -> bool:
        """Returns false if a piped command failed. In a terminal, Ctrl-C stops only a command or a line."""
        if not self.prompt:
            if isinstance(sys.stdin, io.TextIOWrapper):
                sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)
            self.cmdloop()
            return not self._has_failed
        with contextlib.suppress(ImportError):
            import readline

            readline.set_completer_delims(" ")
        screen.say(f"{len(self._tensors):,} tensors. Tab completes their names; `help` lists the commands.")
        while True:
            try:
                self.cmdloop()
                return True
            except KeyboardInterrupt:
                screen.say()

    def onecmd(self, line: str) -> bool:
        """An error ends only its command. An empty line steps."""
        word, rest, *_ = *line.split(maxsplit=1), "", ""
        word = "quit" if line == "EOF" else _SHORT.get(word, word or "step")
        try:
            if word not in _COMMANDS:
                raise _invalid(f"there is no command {word!r}; try help")
            return bool(getattr(self, f"do_{word}")(rest.strip()))
        except OpError as error:
            screen.complain("error", str(error))
            self._has_failed = True
            return False

    def completenames(self, text: str, *ignored: Any) -> list[str]:
        """Completes a command."""
        return [f"{name} " for name in _COMMANDS if name.startswith(text)]

    def completedefault(self, *context: Any) -> list[str]:
        """Completes a tensor's name, which may have spaces."""
        word, line, _, end = context
        typed = line[:end].partition(" ")[2].lstrip()
        return [name[len(typed) - len(word) :] for name in self._tensors if name.startswith(typed)]

    def _find(self, name: str) -> Tensor:
        if not name:
            raise _invalid("name a tensor; `list` shows them")
        return self._named[name] if name in self._named else inputs.find_result(self._graph, name)

    def _value(self, tensor: Tensor) -> Array | None:
        with screen.working("running"):
            return value_of(self._stepper.advance(tensor))

    def _brief(self, tensor: Tensor) -> str:
        handle = self._stepper._native.peek(tensor, False)
        if handle is None:
            return f"{screen.declared(tensor)}, not reached"
        value = value_of(handle)
        return "resource" if value is None else str(Statistics.of(value))

    def _show(self, op: Operation, **groups: list[Tensor]) -> None:
        screen.say(f"{op.name} ({op.type})", "bold")
        rows = [
            row
            for label, tensors in groups.items()
            for tensor in tensors
            for row in [(f"  {label}", tensor.name), ("", self._brief(tensor))]
        ]
        if rows:
            screen.table(rows, header=False)

    def do_step(self, count: str) -> None:
        """step [N]: Run the next op, or the next N; so does an empty line."""
        if count and not (count.isascii() and count.isdigit() and len(count) < 19):
            raise _invalid(f"{count!r} is not a number of steps")
        left = int(count or 1)
        while left:
            name = self._stepper.step()
            if name is None:
                screen.say("The run is at its end; `cont` shows its results.")
                return
            op = self._graph.get_operation_by_name(name)
            if not is_constant(op):
                self._last, left = op, left - 1
                self._show(op, output=op.outputs)

    def do_cont(self, name: str) -> None:
        """cont [NAME]: Run up to a tensor, or to the end, and show it."""
        found = self._find(name) if name else None
        for shown, tensor in (self._fetches if found is None else {screen.name_of(found): found}).items():
            screen.value(shown, self._value(tensor))
            self._last = tensor.op

    def do_print(self, name: str) -> None:
        """print NAME: Show up to 1,000 elements of a tensor, running what it needs."""
        tensor = self._find(name)
        screen.value(screen.name_of(tensor), self._value(tensor), most=1000)

    def do_info(self, name: str) -> None:
        """info [NAME]: Show a tensor's op, or the last op, with its inputs."""
        op = self._last if self._last and not name else self._find(name).op
        self._show(op, input=list(op.inputs), output=op.outputs)

    def do_list(self, part: str) -> None:
        """list [TEXT]: List the tensors whose names have TEXT; * marks those reached."""
        reached = self._stepper._native.peek
        rows = [
            ("*" * (reached(tensor, False) is not None), tensor.op.type, name)
            for name, tensor in self._tensors.items()
            if part in name
        ]
        if not rows:
            raise _invalid(f"no tensor's name has {part!r}")
        screen.table(rows, header=False)

    def do_set(self, text: str) -> None:
        """set NAME=VALUE: Override a tensor; values are as for -i."""
        text = re.sub(r" += *| *= +", "=", text, count=1)
        shown = max((name for name in self._tensors if text.startswith(f"{name}=")), key=len, default=None)
        text = text if shown is None else self._tensors[shown].name + text[len(shown) :]
        self._stepper.override_tensor(*inputs.assignment(self._graph, text, self._random))

    def do_unset(self, name: str) -> None:
        """unset NAME: Remove an override."""
        self._stepper.remove_override(self._graph.inputs.get(name, self._find(name)))

    def do_help(self, _: str) -> None:
        """help: Show this."""
        screen.table([getattr(self, f"do_{name}").__doc__.split(": ", 1) for name in _COMMANDS], header=False)

    def do_quit(self, _: str) -> bool:
        """quit: Leave; so does Ctrl-D."""
        return True
