"""Rewrite a plain export of a Llama with onnxruntime's own fused operators, on which it is at its best."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from race import Array

_VENDOR = "com.microsoft"


class Llama(NamedTuple):
    """What the weights do not tell of a model."""

    layers: int
    heads: int
    key_heads: int
    head_size: int
    positions: int
    rotary_base: float
    epsilon: float


class Export:
    """A plain export, with its weights by the names of their modules."""

    def __init__(self, path: Path) -> None:
        import onnx

        self.graph, self.array = onnx.load(path).graph, onnx.numpy_helper.to_array
        self.tensors = {tensor.name: tensor for tensor in self.graph.initializer}
        # The output layer may read the embedding, transposed.
        self.turned = transposed_weights(self.graph)
        # The exporter numbers a product's weights, but names the node after its module.
        self.matrices = {
            node.name.removesuffix("/MatMul"): node.input[1]
            for node in self.graph.node
            if node.op_type == "MatMul" and (node.input[1] in self.tensors or node.input[1] in self.turned)
        }

    def weight(self, module: str) -> Array:
        return self.array(self.tensors[f"{module}.weight"])

    def matrix(self, module: str) -> Array:
        name = self.matrices[module]
        matrix: Array = self.array(self.tensors[self.turned.get(name, name)])
        return matrix.T if name in self.turned else matrix


def transposed_weights(graph: Any) -> dict[str, str]:
    """Return the initializer behind each value that is the transpose of one."""
    stored = {tensor.name for tensor in graph.initializer}
    turns = (node for node in graph.node if node.op_type == "Transpose" and node.input[0] in stored)
    return {node.output[0]: node.input[0] for node in turns}


def write(export: Path, llama: Llama, path: Path) -> None:
    """Write the model with the weights of `export`. It gives the last position's logits, and the caches."""
    path.write_bytes(_Rewriter(Export(export), llama).model().SerializeToString())


class _Rewriter:
    def __init__(self, export: Export, llama: Llama) -> None:
        import onnx

        self.export, self.llama, self.graph = export, llama, onnx.GraphProto(name="llama")
        plain = export.graph
        self.graph.input.extend(value for value in plain.input if value.name != "position_ids")
        self.graph.output.extend(
            onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, None)
            for value in plain.output
        )

    def model(self) -> Any:
        from onnx import TensorProto, helper

        llama, one = self.llama, self.constant(np.array([1]))
        rates = (llama.rotary_base ** (-np.arange(0, llama.head_size, 2) / llama.head_size)).astype("f")
        angles = np.arange(llama.positions, dtype="f")[:, None] * rates
        lengths = self.add("ReduceSum", ["attention_mask", one], keepdims=0)
        shared = [
            self.add("Cast", [self.add("Sub", [lengths, one])], to=TensorProto.INT32),
            self.add("Cast", [self.add("Shape", ["attention_mask"], start=1)], to=TensorProto.INT32),
            self.constant(np.cos(angles)),
            self.constant(np.sin(angles)),
        ]
        norms = [f"model.layers.{index}.input_layernorm" for index in range(llama.layers)] + ["model.norm"]
        total = self.add("Gather", [self.kept("model.embed_tokens"), "input_ids"])
        x = self.add("SimplifiedLayerNormalization", [total, self.kept(norms[0])], epsilon=llama.epsilon)
        for index in range(llama.layers):
            layer = f"model.layers.{index}"
            x, total = self.normalised_sum(
                total, self.attention(x, index, shared), f"{layer}.post_attention_layernorm"
            )
            x, total = self.normalised_sum(total, self.feed_forward(x, index), norms[index + 1])
        last = self.add("Gather", [x, self.constant(np.array([-1]))], axis=1)
        self.add("Identity", [self.product(last, "/lm_head")], ["logits"])
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_VENDOR, 1)]
        return helper.make_model(self.graph, opset_imports=opsets, ir_version=10)

    def attention(self, x: str, index: int, shared: list[str]) -> str:
        module = f"/model/layers.{index}/self_attn"
        packed = self.product(x, *(f"{module}/{part}_proj" for part in "qkv"))
        mixed = self.add(
            "GroupQueryAttention",
            [packed, "", "", f"past_key_values.{index}.key", f"past_key_values.{index}.value", *shared],
            [module, f"present.{index}.key", f"present.{index}.value"],
            domain=_VENDOR,
            num_heads=self.llama.heads,
            kv_num_heads=self.llama.key_heads,
            do_rotary=1,
        )
        return self.product(mixed, f"{module}/o_proj")

    def feed_forward(self, x: str, index: int) -> str:
        module = f"/model/layers.{index}/mlp"
        gate, up = (self.product(x, f"{module}/{part}_proj") for part in ("gate", "up"))
        opened = self.add("Mul", [gate, self.add("Sigmoid", [gate])])
        return self.product(self.add("Mul", [opened, up]), f"{module}/down_proj")

    def normalised_sum(self, total: str, update: str, module: str) -> tuple[str, str]:
        inputs, outputs = [total, update, self.kept(module)], [module, "", "", f"{module}.total"]
        self.add(
            "SkipSimplifiedLayerNormalization", inputs, outputs, domain=_VENDOR, epsilon=self.llama.epsilon
        )
        return outputs[0], outputs[3]

    def product(self, x: str, *modules: str) -> str:
        parts = [self.export.matrix(module) for module in modules]
        return self.add("MatMul", [x, self.constant(np.hstack(parts))])

    def kept(self, module: str) -> str:
        return self.constant(self.export.weight(module))

    def constant(self, value: Array) -> str:
        from onnx import numpy_helper

        name = f"constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def add(self, op: str, inputs: list[str], outputs: list[str] | None = None, **attributes: Any) -> str:
        """Append a node, and return its first output."""
        from onnx import helper

        outputs = outputs or [f"value{len(self.graph.node)}"]
        self.graph.node.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs[0]
