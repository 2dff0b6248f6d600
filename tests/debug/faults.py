"""Models with planted faults."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import hilt
from assets import fetch
from hilt import debug

OUTPUTS = ["output", "stateN"]


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def floats_of_run(name, feeds, folder):
    with hilt.Session(hilt.load(fetch(name))) as sess:
        debug.dump(sess, OUTPUTS, feeds, folder / "run")
    arrays = debug.load_dump(folder / "run")
    return {key: array for key, array in arrays.items() if array.dtype == np.float32 and array.size}


def with_nan(name, arrays, seed):
    """Returns the model in which a random node's output is a logarithm of negative numbers, and that name."""
    model = onnx.load(fetch(name))
    places = [
        (graph, position)
        for graph in graphs(model.graph)
        for position, node in enumerate(graph.node)
        if node.output[0] in arrays and node.op_type not in ("Constant", "If")
    ]
    graph, position = places[np.random.default_rng(seed).integers(len(places))]
    victim, graph.node[position].output[0] = graph.node[position].output[0], "sound"
    planted = [
        helper.make_node("Sigmoid", ["sound"], ["positive"]),
        helper.make_node("Constant", [], ["two"], value_float=2.0),
        helper.make_node("Sub", ["positive", "two"], ["negative"]),
        helper.make_node("Log", ["negative"], [victim]),
    ]
    for offset, node in enumerate(planted, 1):
        graph.node.insert(position + offset, node)
    return model.SerializeToString(), victim


def with_changed_weight(name, arrays, seed):
    """Returns the model with one element of a random weight off by 0.01, the weight's name, and the index."""
    model, weights = onnx.load(fetch(name)), {}
    for graph in graphs(model.graph):
        weights |= {tensor.name: tensor for tensor in graph.initializer}
        weights |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    random = np.random.default_rng(seed)
    victim = str(random.choice([key for key in weights if key in arrays and arrays[key].size > 1]))
    changed = arrays[victim].copy()
    index = tuple(map(int, random.integers(changed.shape)))
    changed[index] += 0.01
    weights[victim].CopyFrom(numpy_helper.from_array(changed, weights[victim].name))
    return model.SerializeToString(), victim, index


def small_model(nodes, inputs, outputs, initializers=()):
    """Returns a model whose `inputs` are float vectors."""
    graph = helper.make_graph(
        nodes,
        "small",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n"]) for name in inputs],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        initializers,
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("custom", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
