"""Builds ONNX models, runs them with onnxruntime and with Hilt, and compares.

A `Case` is one node. It is tried at opsets 13 and 18 and on both sides of every change to its op in between,
wherever that opset allows its attributes and dtypes; and at each, once per `Mode`.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import hilt

OPSETS = range(13, 19)
FLOATS = ["float16", "float32", "float64"]
SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
NUMBERS = FLOATS + SIGNED + UNSIGNED
EVERY = [*NUMBERS, "bool"]
NAN, INF = float("nan"), float("inf")


def array(values, dtype="float32"):
    return np.array(values, dtype)


def _rng(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def data(shape, dtype="float32", seed=0):
    """Small values whose sums and products are exact, so that the order of summation does not matter."""
    if dtype == "bool":
        return np.asarray(_rng(shape, seed).integers(0, 2, shape), bool)
    values = _rng(shape, seed).integers(0 if dtype in UNSIGNED else -5, 6, shape)
    return np.asarray(values / 2 if dtype in FLOATS else values).astype(dtype)


def uniform(shape, dtype="float32", low=-3.0, high=3.0, seed=0):
    """Floats that use the whole mantissa."""
    return np.asarray(_rng(shape, seed).uniform(low, high, shape)).astype(dtype)


class Arg(np.ndarray):
    """An operand that holds sizes or axes. It can be fed, but its own shape is always declared."""


def arg(values, dtype="int64"):
    return np.array(values, dtype).view(Arg)


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def node(op, inputs, outputs, **attributes):
    """`node("Add", "a b", "sum")`"""
    return helper.make_node(op, inputs.split(), outputs.split(), **attributes)


def declare(name, dtype="float32", shape=None):
    return helper.make_tensor_value_info(name, onnx_type(dtype), shape)


def graph(nodes, inputs, outputs, initializers=None):
    """An initializer is an array or a `TensorProto`."""
    tensors = [
        x if isinstance(x, onnx.TensorProto) else numpy_helper.from_array(np.asarray(x), name)
        for name, x in (initializers or {}).items()
    ]
    return helper.make_graph(nodes, "graph", inputs, outputs, tensors)


def model(nodes, inputs, outputs, initializers=None, *, opset=18, domains=()):
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph(nodes, inputs, outputs, initializers), opset_imports=imports, ir_version=8)


def load(proto):
    return hilt.load(proto.SerializeToString())


def onnxruntime_session(proto):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


def run_onnxruntime(proto, feeds):
    return onnxruntime_session(proto).run(None, feeds)


def run_reference(proto, feeds):
    """onnx's own evaluator, for what onnxruntime lacks."""
    with np.errstate(all="ignore"):
        return [np.asarray(value) for value in ReferenceEvaluator(proto).run(None, feeds)]


def run_oracle(proto, feeds):
    try:
        return run_onnxruntime(proto, feeds)
    except ort_errors.NotImplemented:  # It has no kernel for these dtypes.
        return run_reference(proto, feeds)


def run_hilt(proto, feeds):
    with hilt.Session(load(proto)) as sess:
        return sess.run([output.name for output in proto.graph.output], feeds)


def assert_same(actual, expected, ulps=0):
    """Exact, or within `ulps` machine epsilons of the result's magnitude plus one."""
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if ulps and expected.dtype.name in FLOATS:
        # float16 is computed in float32, so only the last rounding differs.
        tolerance = min(ulps, 2 if expected.dtype == np.float16 else ulps) * float(
            np.finfo(expected.dtype).eps
        )
        np.testing.assert_allclose(
            actual.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance
        )
    else:
        np.testing.assert_array_equal(actual, expected)


def check_model(proto, *runs, ulps=0):
    """One session gives what onnxruntime does for each of the feeds in `runs`."""
    onnx.checker.check_model(proto)
    oracle, names = onnxruntime_session(proto), [output.name for output in proto.graph.output]
    with hilt.Session(load(proto)) as sess:
        for feeds in runs:
            for value, expected in zip(sess.run(names, feeds), oracle.run(names, feeds), strict=True):
                assert_same(value, expected, ulps)


class Mode(NamedTuple):
    """How the first operand, the other operands and the `Arg`s get into the graph."""

    first: str
    others: str
    args: str


FED = Mode("static", "static", "static")
MODES = [
    FED,
    Mode("symbolic", "symbolic", "static"),
    Mode("symbolic", "symbolic", "initializer"),
    Mode("static", "initializer", "initializer"),
    Mode("symbolic", "initializer", "initializer"),
    Mode("initializer", "symbolic", "initializer"),
    Mode("initializer", "initializer", "initializer"),
]


class Case:
    """One node. An operand of None is left out, as is an output whose entry in `outputs` is ""."""

    def __init__(
        self,
        op: str,
        *operands,
        outputs=("y",),
        opsets=OPSETS,
        ulps=0,
        oracle: Callable = run_oracle,
        **attributes,
    ):
        self.op, self.operands, self.attributes = op, operands, attributes
        self.outputs, self.allowed, self.ulps, self.oracle = outputs, opsets, ulps, oracle

    def __str__(self):
        def describe(x):
            if isinstance(x, onnx.TensorProto):
                x = numpy_helper.to_array(x)
            if isinstance(x, np.ndarray):
                return str(x.tolist()) if isinstance(x, Arg) else f"{x.dtype}{list(x.shape)}"
            return str(x)

        attributes = [f"{key}={describe(value)}" for key, value in self.attributes.items()]
        return "-".join([self.op, *map(describe, self.operands), *attributes]).replace(" ", "")

    def defined_at(self, opset):
        schema = onnx.defs.get_schema(self.op, opset)
        if len(self.operands) > schema.max_input or not set(self.attributes) <= set(schema.attributes):
            return False
        names = (x is not None and onnx.TensorProto.DataType.Name(onnx_type(x.dtype)) for x in self.operands)
        return all(
            not name or f"tensor({name.lower()})" in formal.types
            for name, formal in zip(names, schema.inputs, strict=False)
        )

    def opsets(self):
        changes = {onnx.defs.get_schema(self.op, opset).since_version for opset in OPSETS}
        edges = {OPSETS[0], OPSETS[-1], *changes, *(opset - 1 for opset in changes)}
        found = [opset for opset in self.allowed if opset in edges and self.defined_at(opset)]
        assert found, "no opset allows this case"
        return found

    def forms(self, mode):
        return tuple(
            None if x is None else mode.args if isinstance(x, Arg) else mode.others if i else mode.first
            for i, x in enumerate(self.operands)
        )

    def modes(self):
        """The modes that give different models."""
        return list({self.forms(mode): mode for mode in MODES}.values())

    def build(self, opset, mode, results=None):
        """The model and its feeds. Outputs have the dtypes and ranks of `results`, or else no type."""
        names, inputs, initializers, feeds = [], [], {}, {}
        for i, (x, form) in enumerate(zip(self.operands, self.forms(mode), strict=True)):
            names.append(name := f"x{i}" if form else "")
            if form == "initializer":
                initializers[name] = x
            elif form:
                shape = x.shape if form == "static" else [f"{name}_{axis}" for axis in range(x.ndim)]
                inputs.append(declare(name, x.dtype, shape))
                feeds[name] = np.asarray(x)
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs if name]
        if results:
            outputs = [
                declare(o.name, y.dtype, [None] * y.ndim) for o, y in zip(outputs, results, strict=True)
            ]
        made = helper.make_node(self.op, names, self.outputs)
        for key, value in self.attributes.items():
            kind = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
            made.attribute.append(helper.make_attribute(key, value, attr_type=kind))
        return model([made], inputs, outputs, initializers, opset=opset), feeds


def each(cases):
    return pytest.mark.parametrize("case", list(cases), ids=str)


def check(case):
    for opset in case.opsets():
        expected = case.oracle(*case.build(opset, FED))
        for mode in case.modes():
            try:
                proto, feeds = case.build(opset, mode, expected)
                loaded = load(proto)
                assert loaded.unsupported_ops() == []
                with hilt.Session(loaded) as sess:
                    values = sess.run(list(loaded.outputs), feeds)
                for tensor, value, want in zip(loaded.outputs.values(), values, expected, strict=True):
                    assert_same(value, want, case.ulps)
                    assert tensor.dtype.name == want.dtype.name
                    if tensor.shape.rank is not None:
                        sizes = zip(tensor.shape.as_list(), want.shape, strict=True)
                        assert all(static in (None, size) for static, size in sizes), tensor.shape
            except Exception as error:
                error.add_note(f"at opset {opset}, in {mode}")
                raise


def check_invalid(case):
    """onnxruntime refuses the case, and so does Hilt: when loading or when running, in every mode."""
    refusals = (
        ort_errors.Fail,
        ort_errors.InvalidArgument,
        ort_errors.InvalidGraph,
        ort_errors.RuntimeException,
    )
    for opset in case.opsets():
        with pytest.raises(refusals):
            run_onnxruntime(*case.build(opset, FED))
        for mode in case.modes():
            with pytest.raises(hilt.errors.InvalidArgumentError):
                run_hilt(*case.build(opset, mode))
                pytest.fail(f"accepted at opset {opset}, in {mode}")
