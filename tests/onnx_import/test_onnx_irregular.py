"""Models and feeds that bend the format's rules, and that onnxruntime takes."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx_oracle import array, assert_same, data, declare, graph, load, model, node, run_hilt, run_onnxruntime

import hilt
from hilt.errors import InvalidArgumentError

X = {"x": array([1, 2])}


def adding(*nodes, inputs=(), **options):
    return model(
        [*nodes, node("Add", "x w", "y")], [declare("x", shape=[2]), *inputs], [declare("y")], **options
    )


def agree(proto, feeds=X):
    assert_same(run_hilt(proto, feeds)[0], run_onnxruntime(proto, feeds)[0])


@pytest.mark.parametrize("shape", [(), (15, 2), (16, 2), (4096, 2)])
@pytest.mark.parametrize("kinds", ["ii", "iii", "ic", "cc"])
def test_a_constant_that_is_defined_again(kinds, shape):
    """Each definition is an initializer or a node."""
    tensors = [(kind, numpy_helper.from_array(data(shape) + 10 * at, "w")) for at, kind in enumerate(kinds)]
    proto = adding(*(node("Constant", "", "w", value=tensor) for kind, tensor in tensors if kind == "c"))
    proto.graph.initializer.extend(tensor for kind, tensor in tensors if kind == "i")
    agree(proto)


def test_a_constant_node_that_is_listed_as_an_input():
    agree(adding(node("Constant", "", "w", value_floats=[3.0, 4.0]), inputs=[declare("w", shape=[2])]))


def sparse(indices, shape=(50, 2)):
    values = numpy_helper.from_array(array([7, 8]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(array(indices, "int64")), shape)


@pytest.mark.parametrize("shape", [(3, 2), (50, 2)])
@pytest.mark.parametrize("indices", [[1, 4], [[0, 1], [2, 0]]])
def test_sparse_constants(indices, shape):
    agree(adding(node("Constant", "", "w", sparse_value=sparse(indices, shape))))
    (proto := adding()).graph.sparse_initializer.append(sparse(indices, shape))
    agree(proto)


@pytest.mark.parametrize("count", [0, 2**20 + 1])
def test_sparse_constants_with_no_indices_or_many_narrow_ones(count):
    values, indices = np.arange(count, dtype="float32"), np.arange(count, dtype="int32") * 2
    tensor = helper.make_sparse_tensor(*map(numpy_helper.from_array, [values, indices]), [2 * count + 2])
    if not count:
        tensor.ClearField("indices")
    expected = np.zeros(2 * count + 2, "float32")
    expected[indices] = values
    proto = model([node("Constant", "", "y", sparse_value=tensor)], [], [declare("y")])
    np.testing.assert_array_equal(run_hilt(proto, {})[0], expected)


@pytest.mark.parametrize("indices", [[1, 100], [-1, 2], [[0, 2], [1, 0]], [1], [[1], [2]]])
def test_bad_sparse_indices(indices):
    with pytest.raises(InvalidArgumentError, match=r"an index is outside|cannot be the indices"):
        load(adding(node("Constant", "", "w", sparse_value=sparse(indices))))


def test_the_last_import_of_an_opset_counts():
    proto = model([node("Softmax", "x", "y")], [declare("x")], [declare("y")])
    proto.opset_import.append(helper.make_opsetid("ai.onnx", 11))
    assert run_hilt(proto, {"x": np.zeros((1, 2, 2), "f")})[0][0, 0, 0] == 0.25
    agree(proto, {"x": np.zeros((1, 2, 2), "f")})


def test_stale_shapes_and_a_tools_own_attributes():
    proto = adding(node("Neg", "x", "w", **{"__note": 1}))
    proto.graph.value_info.extend([declare("w", shape=[7, 3]), declare("gone")])
    proto.graph.output[0].CopyFrom(declare("y", shape=[5]))
    agree(proto)


def test_a_body_that_lists_its_initializer_before_its_inputs():
    going = declare("going", bool, [])
    inputs = [declare("k", shape=[2]), declare("step", "int64", []), going, declare("v")]
    body = graph([node("Add", "v k", "next")], inputs, [going, declare("next")], {"k": array([3, 4])})
    proto = adding(
        node("Loop", "n p x", "w", body=body), initializers={"n": np.int64(2), "p": np.array(True)}
    )
    proto.ir_version = 3
    agree(proto)


@pytest.mark.parametrize("default", [None, {"w": array(3)}])
def test_a_scalar_input_takes_one_element_of_any_rank(default):
    proto = adding(inputs=[declare("w", shape=[])], initializers=default)
    agree(proto, X | {"w": array([5])})
    sess = hilt.Session(load(proto))
    for value in [5], [[5]], sess.put([5.0]), hilt.constant([5.0]):
        assert sess.run("y", X | {"w": value}).tolist() == [6, 7]
    assert sess.stream("y", initial={"w": [5]}).step(X).tolist() == [6, 7]
    assert sess.stream("y", initial=X).scan({"w": [[5], [6]]}).tolist() == [[6, 7], [7, 8]]
    for value in [5, 5], [], sess.put([5]):
        with pytest.raises(InvalidArgumentError, match=r"expected float32\[\]"):
            sess.run("y", X | {"w": value})


def test_a_placeholder_beside_a_scalar_input_stays_strict():
    with load(adding(inputs=[declare("w", shape=[])])).as_default() as loaded:
        own = hilt.placeholder(hilt.float32, [])
    with pytest.raises(InvalidArgumentError, match=r"expected float32\[\]"):
        hilt.Session(loaded).run(own, {own: [5]})
