"""Fill the model readers' corpora with a small model of each op, from the ONNX suite and from the tests."""

import hashlib
import importlib
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT / "tests" / folder) for folder in ("", "onnx_import", "tf_import")]
MOST_BYTES = 4096


def add(target, contents):
    if len(contents) <= MOST_BYTES:
        (ROOT / "fuzz/corpus" / target).mkdir(parents=True, exist_ok=True)
        (ROOT / "fuzz/corpus" / target / hashlib.sha1(contents).hexdigest()).write_bytes(contents)


def onnx_models():
    """Each as it is, and with its inputs as constants, so that their values are mutated too."""
    import numpy as np
    import onnx
    from node_suite import arrays, cases

    for case in cases().values():
        add("onnx", case.model.SerializeToString())
        for declared, value in zip(case.model.graph.input, arrays(case.data_sets[0][0]), strict=False):
            if isinstance(value, np.ndarray | np.generic):
                case.model.graph.initializer.append(
                    onnx.numpy_helper.from_array(np.asarray(value), declared.name)
                )
        add("onnx", case.model.SerializeToString())


def packed_formats():
    """Each small type in both of its fields, and each format of blocks. The suite has only some."""
    import numpy as np
    from onnx import helper, numpy_helper
    from onnx_oracle import declare, model, node, onnx_type
    from small_types import BLOCKS, SMALL, drawn

    def add_model(nodes, constants):
        add("onnx", model(nodes, [], [declare("y")], constants, opset=29).SerializeToString())

    for dtype in SMALL:
        values, scale = drawn((3, 5), dtype), np.ones((3, 2), "float32")
        listed = helper.make_tensor("w", onnx_type(dtype), values.shape, values)
        nodes = [
            node("DequantizeLinear", "w scale", "wide", block_size=4),
            node("CastLike", "wide w", "small"),
            node("Cast", "small", "y", to=onnx_type("float32")),
        ]
        for tensor in numpy_helper.from_array(values, "w"), listed:
            add_model(nodes, {"w": tensor, "scale": scale})
    for name, (elements, size) in BLOCKS.items():
        decode = node("DequantizePacked", "x", "y", format=f"gguf:{name}", shape=[elements])
        add_model([decode], {"x": np.arange(size).astype("uint8")})


def packed_weights():
    """Products and gathers that read codes as they are. Their inputs need sizes, as feeds are made up."""
    from test_microsoft_blocks import block_models

    for proto, feeds in block_models():
        for declared, value in zip(proto.graph.input, feeds.values(), strict=True):
            for dim, size in zip(declared.type.tensor_type.shape.dim, value.shape, strict=True):
                dim.dim_value = size
        add("onnx", proto.SerializeToString())


def tensorflow_graphs():
    from samples import array
    from test_tf_control_flow import PROGRAMS, X
    from tf_graphs import Case, build

    cases = {fn.__name__: Case(fn.__name__, fn, array(2, "int32"), X) for fn in PROGRAMS}
    for area in "math", "arrays", "layers", "images", "signal", "lists":
        for group in importlib.import_module(f"test_tf_{area}").test_ops.pytestmark[0].args[1]:
            cases |= {case.name.split()[0]: case for case in group()}
    for case in cases.values():
        for form in "constant", "unknown sizes", "function":
            add("graph_def", build([case], form)[0].as_graph_def().SerializeToString())


if __name__ == "__main__":
    onnx_models()
    packed_formats()
    packed_weights()
    tensorflow_graphs()
