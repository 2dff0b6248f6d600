"""ONNX's If: nesting, names from outer scopes, and feeding and fetching inside its branches."""

import itertools

import numpy as np
import pytest
from onnx_oracle import array, assert_same, check_model, data, declare, graph, load, model, node

import hilt
from hilt.errors import InvalidArgumentError

opsets = pytest.mark.parametrize("opset", [13, 15, 16, 18])
X = array([1, -2, 3])
INPUTS = [declare("x", shape=["n"]), declare("p", bool, []), declare("q", bool, [])]


def branch(*nodes, outputs=None, **initializers):
    return graph(nodes, [], [declare(name) for name in outputs or nodes[-1].output], initializers)


def choose(condition, outputs, then, otherwise):
    return node("If", condition, outputs, then_branch=then, else_branch=otherwise)


def vector_model(nodes, outputs="y", initializers=None, opset=18):
    return model(
        nodes, INPUTS, [declare(name, shape=[None]) for name in outputs.split()], initializers, opset=opset
    )


def feeds(p, q=False, x=X):
    return {"x": x, "p": np.array(p), "q": np.array(q)}


EVERY_PATH = [feeds(p, q, x) for x in [X, data((7,))] for p, q in itertools.product([True, False], repeat=2)]


def nested(opset=18):
    """`-((2x + 10) * x if q else 2x + 10 - |x|) if p else |x| * 3`"""
    inner = choose(
        "q", "inner", branch(node("Mul", "shifted x", "product")), branch(node("Sub", "shifted size", "gap"))
    )
    then = branch(
        node("Mul", "x two", "doubled"),
        node("Add", "doubled ten", "shifted"),
        inner,
        node("Neg", "inner", "negated"),
        ten=array(10),
    )
    otherwise = branch(node("Constant", "", "three", value_float=3.0), node("Mul", "size three", "tripled"))
    return vector_model(
        [node("Abs", "x", "size"), choose("p", "y", then, otherwise)], "y", {"two": array(2)}, opset
    )


@pytest.fixture
def sess():
    with hilt.Session(load(nested())) as session:
        yield session


@opsets
def test_nested_branches_read_every_outer_scope(opset):
    check_model(nested(opset), *EVERY_PATH)


@opsets
def test_several_outputs_of_different_sizes(opset):
    then = branch(node("Concat", "x x", "a", axis=0), node("Identity", "x", "b"), outputs="ab")
    otherwise = branch(node("Neg", "x", "c"), node("Constant", "", "d", value_floats=[5.0]), outputs="dc")
    nodes = [choose("p", "u v", then, otherwise), node("Concat", "u v", "y", axis=0)]
    check_model(vector_model(nodes, "u v y", opset=opset), *EVERY_PATH)


def test_branches_of_different_ranks():
    """PyTorch exports `squeeze(axis)` this way."""
    nodes = [
        node("Shape", "x", "last", start=-1),
        node("Equal", "last one", "is_one"),  # The condition has one element, but is not a scalar.
        choose("is_one", "chosen", branch(node("Squeeze", "x one", "a")), branch(node("Identity", "x", "b"))),
        node("Shape", "chosen", "y"),
        node("Relu", "chosen", "active"),
        node("ReduceSum", "active", "total", keepdims=0),
    ]
    outputs = [declare("y", "int64", [None]), declare("total", shape=[])]
    proto = model(nodes, [declare("x", shape=["a", "b"])], outputs, {"one": array([1], "int64")})
    check_model(proto, *({"x": data(shape)} for shape in [(3, 1), (3, 2), (4, 1)]))


def test_a_condition_computed_from_the_data():
    nodes = [
        node("ReduceSum", "x", "total", keepdims=0),
        node("Greater", "total zero", "positive"),
        choose("positive", "y", branch(node("Add", "x total", "a")), branch(node("Neg", "x", "b"))),
    ]
    check_model(vector_model(nodes, "y", {"zero": array(0)}), *(feeds(True, x=x) for x in [X, -X, X]))


@pytest.mark.parametrize("value", [True, False])
def test_a_constant_condition(value):
    nodes = [choose("c", "y", branch(node("Abs", "x", "a")), branch(node("Neg", "x", "b")))]
    check_model(vector_model(nodes, "y", {"c": np.array(value)}), feeds(True))


def test_sibling_scopes_may_use_the_same_names():
    def scaled(source, factor):
        return branch(node("Mul", f"{source} k", "t"), node("Add", "t k", "out"), k=array(factor))

    nodes = [
        choose("p", "u", scaled("x", 2), scaled("x", 3)),
        choose("q", "y", scaled("u", 5), scaled("u", 7)),
    ]
    check_model(vector_model(nodes), *EVERY_PATH)


def test_a_branch_may_return_its_own_initializer():
    nodes = [choose("p", "y", branch(outputs=["w"], w=array([4, 5])), branch(node("Neg", "x", "b")))]
    check_model(vector_model(nodes), *EVERY_PATH)


def test_the_branch_not_taken_does_not_run():
    failing = branch(node("Gather", "x far", "a"), far=array([99], "int64"))
    with hilt.Session(load(vector_model([choose("p", "y", failing, branch(node("Neg", "x", "b")))]))) as sess:
        with pytest.raises(InvalidArgumentError):
            sess.run("y", feeds(True))
        assert_same(sess.run("y", feeds(False)), -X)


def test_a_branch_that_cannot_fit_the_declared_shapes_is_harmless_until_taken():
    nodes = [choose("p", "y", branch(node("Squeeze", "x zero", "a")), branch(node("Neg", "x", "b")))]
    inputs = [declare("x", shape=[3]), declare("p", bool, [])]
    with hilt.Session(load(model(nodes, inputs, [declare("y")], {"zero": array([0], "int64")}))) as sess:
        assert_same(sess.run("y", {"x": X, "p": False}), -X)
        with pytest.raises(InvalidArgumentError):
            sess.run("y", {"x": X, "p": True})


def test_a_condition_of_two_elements_is_refused():
    nodes = [
        node("Less", "x x", "c"),
        choose("c", "y", branch(node("Abs", "x", "a")), branch(node("Neg", "x", "b"))),
    ]
    with hilt.Session(load(vector_model(nodes))) as sess:
        with pytest.raises(InvalidArgumentError):
            sess.run("y", feeds(True, x=X[:2]))
        assert_same(sess.run("y", feeds(True, x=X[:1])), -X[:1])


def test_fetching_inside_the_branches_taken(sess):
    doubled, product, y = sess.run(["doubled", "product", "y"], feeds(True, True))
    assert_same(doubled, 2 * X)
    assert_same(product, (2 * X + 10) * X)
    assert_same(y, -product)
    assert_same(sess.run("gap", feeds(True, False)), 2 * X + 10 - abs(X))
    assert_same(sess.run(hilt.keep("tripled"), feeds(False)).numpy(), 3 * abs(X))


@pytest.mark.parametrize(
    ("name", "p", "q"),
    [("doubled", False, True), ("tripled", True, True), ("product", True, False), ("product", False, True)],
)
def test_fetching_from_a_branch_not_taken_raises(sess, name, p, q):
    for fetches in [name, ["y", name]]:
        with pytest.raises(InvalidArgumentError, match=name):
            sess.run(fetches, feeds(p, q))
    assert_same(sess.run("y", feeds(False)), 3 * abs(X))


def test_feeding_inside_a_branch(sess):
    fed = array([5, 6, 7])
    assert_same(sess.run("y", {**feeds(True, True), "doubled": fed}), -(fed + 10) * X)
    assert_same(sess.run("y", {**feeds(True, False), "gap": sess.put(fed)}), -fed)
    assert_same(sess.run("y", {**feeds(True, True), "ten": 0}), -2 * X * X)
    assert_same(sess.run("y", {**feeds(False), "doubled": fed}), 3 * abs(X))


def test_feeding_an_outer_tensor_reaches_the_branches(sess):
    assert_same(sess.run("y", {**feeds(True, False), "size": [0, 0, 0], "two": 1}), -(X + 10))
