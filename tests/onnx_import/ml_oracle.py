"""Models of one `ai.onnx.ml` node, and their comparison with onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_oracle import assert_same, declare, load, onnxruntime_session, run_hilt

import hilt

DOMAIN = "ai.onnx.ml"
NUMBERS = ["float32", "float64", "int32", "int64"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def strings(values):
    return np.array(values, object)


def labels(kind, count, ints="classlabels_ints"):
    """Class labels that are neither sorted nor the classes' positions."""
    numbers = [(7 * index + 5) % 23 + 2 for index in range(count)]
    return {ints: numbers} if kind is int else {"classlabels_strings": [f"é{n}" for n in numbers]}


def ml_model(op, inputs, opset=3, **attributes):
    outputs = ["label", "scores"] if op.endswith("Classifier") else ["y"]
    node = helper.make_node(op, [info.name for info in inputs], outputs, domain=DOMAIN, **attributes)
    graph = helper.make_graph([node], "graph", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    imports = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=9)


def build(op, *arrays, shape=lambda x: [None] * x.ndim, **attributes):
    """The model and its feeds."""
    feeds = {f"x{index}": x for index, x in enumerate(arrays)}
    return ml_model(op, [declare(name, x.dtype, shape(x)) for name, x in feeds.items()], **attributes), feeds


def assert_matches(actual, expected, ulps=0):
    """Hilt's arrays hold strings as bytes. Dicts must have their keys in the same order."""
    if isinstance(expected, list):
        assert type(actual) is list and [list(row) for row in actual] == [list(row) for row in expected]
        assert all(type(value) is float for row in actual for value in row.values())
        assert_same(*(np.float32([list(row.values()) for row in rows]) for rows in (actual, expected)), ulps)
    elif expected.dtype == object:
        assert_same(actual, np.vectorize(str.encode, [object])(expected))
    else:
        assert_same(actual, expected, ulps)


def check(op, *arrays, ulps=0, oracle_dtype=None, **attributes):
    """With sizes that are known, sizes that are not, and no rank.

    `oracle_dtype` is what onnxruntime is fed instead, for a dtype for which it has no kernel.
    """
    proto, feeds = build(op, *(x.astype(oracle_dtype or x.dtype) for x in arrays), **attributes)
    expected = onnxruntime_session(proto).run(None, feeds)
    for shape in (lambda x: x.shape, lambda x: [None] * x.ndim, lambda x: None):
        proto, feeds = build(op, *arrays, shape=shape, **attributes)
        graph = load(proto)
        assert graph.unsupported_ops() == []
        with hilt.Session(graph) as sess:
            values = sess.run(list(graph.outputs), feeds)
        for tensor, value, want in zip(graph.outputs.values(), values, expected, strict=True):
            assert_matches(value, want, ulps)
            if not isinstance(want, list):
                assert tensor.dtype.name == ("string" if want.dtype == object else want.dtype.name)
                assert tensor.shape.is_compatible_with(want.shape)


def check_refused(op, *arrays, match, error=hilt.errors.InvalidArgumentError, **attributes):
    with pytest.raises(error, match=match):
        run_hilt(*build(op, *arrays, **attributes))
