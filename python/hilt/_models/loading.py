"""`hilt.load`."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from typing import Any, Literal

from hilt import _native
from hilt._graph import members
from hilt._graph.description import Description
from hilt._graph.files import ImportedFile
from hilt._graph.graph import Graph
from hilt._graph.tensor import Tensor
from hilt._models.sources import Readable, Serializable, path_or_contents
from hilt._models.tensorflow import Imported
from hilt.errors import _invalid


@dataclass(frozen=True, slots=True)
class Signature(members.Element):
    """One way to run a SavedModel: its tensors, by the keys that it gives them."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]

    def _record_for(self, graph: Graph) -> members.Record:
        return members.Record(
            _restored, [members.record_all(graph, tensors) for tensors in (self.inputs, self.outputs)]
        )


def _restored(graph: Graph, held: list[dict[str, Any]]) -> Signature:
    return Signature(*(members.restore_all(graph, records) for records in held))


def _signatures(imported: Imported) -> dict[str, Signature]:
    def tensors(signature: str, names: dict[str, str]) -> dict[str, Tensor]:
        found = {key: imported.element(name) for key, name in names.items()}
        if lacking := [key for key, tensor in found.items() if not isinstance(tensor, Tensor)]:
            message = (
                f"signature {signature!r} is loaded without {lacking}, which name no tensors outside a loop"
            )
            warnings.warn(message, stacklevel=2)
        return {key: tensor for key, tensor in found.items() if isinstance(tensor, Tensor)}

    return {
        name: Signature(tensors(name, inputs), tensors(name, outputs))
        for name, (inputs, outputs) in imported.native.signatures().items()
    }


def load(
    path_or_bytes: str | os.PathLike[str] | bytes | Readable | Serializable,
    *,
    signature: str | None = None,
    weights: Literal["int8", "int4"] | None = None,
) -> Graph:
    """Reads an ONNX model, or TensorFlow's frozen graph, checkpoint or SavedModel.

    Every tensor keeps its name. The model's initialisers run now, and each session starts with the variables
    and tables that they and the checkpoint give. An op that Hilt lacks is an error only for a run that needs
    it; see `Graph.unsupported_ops`. Large weights are read from their files when a plan needs them; if they
    have changed by then, that run is an error.

    Args:
        path_or_bytes: The path of a file, a folder or a checkpoint's prefix; the model's bytes; a file that
            is open in binary mode; or an `onnx.ModelProto` or a `GraphDef`. A model that has weights in other
            files needs its path, or an unread file from `open`, which stands for its path.
        signature: The signature of a SavedModel that gives the graph its `inputs` and `outputs`. By default
            it is `"serving_default"`, or the only one. The graph has all of them in `signatures`.
        weights: Has sessions round the large matrices that the model multiplies by to 8 or 4 bits, and what
            is multiplied by them to 8. That is faster and smaller, and changes the results.

    Returns:
        The model's graph, with its `inputs` and `outputs`. A `Session` runs it.

    Raises:
        NotFoundError: The model, or a file that it needs, is not there.
        InvalidArgumentError: It is damaged or of another format, or has no such signature.
        TypeError: It is none of the above, or a file that is open in text mode.

    Example:
        ```python
        import onnx.parser

        import hilt

        model = onnx.parser.parse_model('''
            <ir_version: 9, opset_import: ["": 18]>
            double (float[n] x) => (float[n] y) { y = Add(x, x) }
        ''')
        graph = hilt.load(model)  # or hilt.load("double.onnx")
        with hilt.Session(graph) as sess:
            print(sess.run("y", {"x": [1, 2]}))  # [2. 4.]
        ```
    """
    source = path_or_contents(path_or_bytes)
    loaded, ends, fingerprint, onnx, tensorflow = _native.load_model(source, weights)
    graph = Graph._around(loaded)
    graph._fingerprint = fingerprint
    if tensorflow is None:
        graph._description = Description.from_native(*onnx)
        graph._source = source if isinstance(source, bytes) else os.path.abspath(source)
    else:
        graph._files.append(ImportedFile(tensorflow, range(graph._node_count())))
        graph.signatures = _signatures(Imported(graph, tensorflow))
    names = list(graph.signatures)
    if signature is None and ("serving_default" in names or len(names) == 1):
        signature = "serving_default" if "serving_default" in names else names[0]
    if signature is not None:
        if signature not in names:
            raise _invalid(f"the model has no signature {signature!r}; it has {names or 'no signatures'}")
        chosen = graph.signatures[signature]
        graph.inputs, graph.outputs = chosen.inputs, chosen.outputs
        for key in chosen.inputs | chosen.outputs:
            uses = [
                f"graph.{kind}[{key!r}]" for kind in ("inputs", "outputs") if key in getattr(chosen, kind)
            ]
            graph._hint_at(key, f"that is a key of its signature, so use {' or '.join(uses)}")
    elif not names:
        for named, positions in zip((graph.inputs, graph.outputs), ends, strict=True):
            named.update((tensor.name, tensor) for tensor in map(graph._tensor, positions))
    return graph
