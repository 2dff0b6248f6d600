"""Reading TensorFlow's checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import hilt
from hilt import _native
from hilt._graph.building import refuse
from hilt._models.tensorflow import Slot, restore
from hilt.compat.v1._graph_def import add_file
from hilt.compat.v1._session import get_default_graph
from hilt.errors import _invalid, _mistyped, _unsupported


class Saver:
    """Restores variables: those of `var_list`, or else all of the default graph's.

    Each has its own name in the checkpoint, unless a dict gives it another. `max_to_keep` concerns saving.
    """

    def __init__(
        self,
        var_list: Iterable[hilt.Variable] | Mapping[str, hilt.Variable] | None = None,
        *,
        max_to_keep: int | None = 5,
    ) -> None:
        given = get_default_graph()._variables if var_list is None else var_list
        named = list(
            given.items() if isinstance(given, Mapping) else ((None, variable) for variable in given)
        )
        if not named:
            raise _invalid("there are no variables to restore")
        if not all(
            isinstance(variable, hilt.Variable) and variable.initializer is not None for _, variable in named
        ):
            raise _mistyped("expected a graph's variables, as a list or as a dict by name")
        self._slots = [
            Slot(
                (name, "") if name else variable._part or (variable.op.name, ""),
                variable._handle,
                variable._types[0],
            )
            for name, variable in named
        ]

    def restore(self, sess: hilt.Session, save_path: str | os.PathLike[str] | None) -> None:
        """Gives all the variables their values in the checkpoint with this prefix, or none."""
        if save_path is None:
            raise _invalid("save_path is None: was there no checkpoint in the folder?")
        restore(sess, os.fsdecode(save_path), self._slots)

    def save(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Raises: Hilt only reads checkpoints. See `hilt.save_variables`."""
        raise _unsupported("writing a TensorFlow checkpoint (use hilt.save_variables)")


def import_meta_graph(
    meta_graph_or_file: str | os.PathLike[str],
    clear_devices: bool = False,
    import_scope: str | None = None,
    *,
    input_map: Mapping[str, Any] | None = None,
) -> Saver | None:
    """Adds the graph of a `.meta` file to the default graph. Returns its saver, if it has variables.

    Saved devices are always cleared.
    """
    graph = get_default_graph()
    scope = import_scope or graph._scope.prefix
    imported, _ = add_file(graph, os.fsdecode(meta_graph_or_file), scope, input_map)
    if not imported.slots:
        return Saver() if graph._variables else None
    saver = Saver.__new__(Saver)
    saver._slots = imported.slots
    return saver


def latest_checkpoint(checkpoint_dir: str | os.PathLike[str], latest_filename: None = None) -> str | None:
    """Returns the prefix of the checkpoint that the folder's file `checkpoint` names, if it is there."""
    refuse(latest_filename=latest_filename)
    return _native.latest_checkpoint(checkpoint_dir)


class CheckpointState(NamedTuple):
    """What a folder's file `checkpoint` says."""

    model_checkpoint_path: str


def get_checkpoint_state(checkpoint_dir: str | os.PathLike[str]) -> CheckpointState | None:
    """Returns `latest_checkpoint` in a record."""
    latest = latest_checkpoint(checkpoint_dir)
    return None if latest is None else CheckpointState(latest)
