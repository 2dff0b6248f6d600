"""A model that is built to exhaust a reader is refused with a typed error, in little memory."""

import subprocess
import sys

import onnx
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework.graph_pb2 import GraphDef

PROGRAM = """
import resource, sys
import hilt

resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
try:
    graph = hilt.load(sys.stdin.buffer.read())
    print(hilt.Session(graph).run(graph.outputs or "y:0", {own: 1 for own in graph.inputs.values()}))
except hilt.errors.OpError as error:
    print(type(error).__name__, error)
"""
INPUT = 'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }'


def from_onnx(body, *functions):
    head = '<ir_version: 8, opset_import: ["": 18, "own": 1]>'
    own = "".join(f'<domain: "own", opset_import: ["": 18, "own": 1]> {function}' for function in functions)
    return onnx.parser.parse_model(f"{head} g (float x) => (float y) {{ {body} }} {own}").SerializeToString()


def from_tensorflow(text):
    return text_format.Parse(INPUT + text, GraphDef()).SerializeToString()


def calling(count, calls):
    """Functions of which each calls the next so many times, and the last the first."""
    functions = "".join(
        f'function {{ signature {{ name: "f{index}" input_arg {{ name: "a" }} output_arg {{ name: "b" }} }}'
        + "".join(
            f'node_def {{ name: "n{call}" op: "f{(index + 1) % count}" input: "a" }}' for call in range(calls)
        )
        + 'ret { key: "b" value: "n0:b:0" } }'
        for index in range(count)
    )
    return from_tensorflow(f'node {{ name: "y" op: "f0" input: "x" }} library {{ {functions} }}')


def field(number, contents):
    """A part in the wire format, for files that the libraries would not write."""
    length = [len(contents) >> shift & 127 | 128 * (shift < 28) for shift in range(0, 35, 7)]
    return bytes([number << 3 | 2, *length]) + contents


def empty(number):
    """Ten million parts of two bytes, which would take gigabytes once decoded."""
    return bytes([number << 3 | 2, 0]) * 10**7


def nested_onnx():
    graph = b""
    for _ in range(5000):
        graph = field(1, field(4, b"If") + field(5, field(6, graph)))
    return b"\x08\x08" + field(7, graph)


def switches(count):
    nodes = (f'node {{ name: "s{n + 1}" op: "Switch" input: "s{n}" input: "x" }}' for n in range(count))
    return from_tensorflow('node { name: "s0" op: "Identity" input: "x" }' + "".join(nodes))


def unset_list(count, reader):
    """The sum of a list of so many items of 64 floats, none of which is set."""
    with tf.Graph().as_default() as graph:
        items = tf.raw_ops.TensorListReserve(
            element_shape=[1, 64], num_elements=count, element_dtype="float32"
        )
        if reader == "stack":
            whole = tf.raw_ops.TensorListStack(input_handle=items, element_shape=-1, element_dtype="float32")
        else:
            whole = tf.raw_ops.TensorListConcat(input_handle=items, element_dtype="float32").tensor
        tf.reduce_sum(whole, name="y")
    return graph.as_graph_def().SerializeToString()


HUGE = (
    'node { name: "c" op: "Const" attr { key: "value" value { tensor { dtype: DT_FLOAT float_val: 1 '
    "tensor_shape { dim { size: 1000000 } dim { size: 1000000 } } } } } } "
    'node { name: "y" op: "Mul" input: ["x", "c"] }'
)
MODELS = {
    "onnx cut": (lambda: from_onnx("y = Neg(x)")[:-30], "damaged"),
    "onnx cycle": (lambda: from_onnx("y = Add(x, z) z = Neg(y)"), "depends on itself"),
    "onnx recursion": (lambda: from_onnx("y = own.f(x)", "f (a) => (b) { b = own.f(a) }"), "nested"),
    "onnx nesting": (nested_onnx, "nested more than 100"),
    "onnx huge": (
        lambda: from_onnx(
            "s = Constant<value_ints=[1000000, 1000000]>() c = ConstantOfShape(s) y = Add(x, c)"
        ),
        "cannot allocate",
    ),
    "onnx long sequence": (
        lambda: from_onnx(
            "s = Constant<value_ints=[1000000000000, 0]>() c = ConstantOfShape(s) parts = SplitToSequence(c) "
            "n = SequenceLength(parts) y = Cast<to=1>(n)"
        ),
        "at most 4194304 parts",
    ),
    "onnx nodes": (lambda: b"\x08\x08" + field(7, empty(1)), "1048576 nodes"),
    "onnx attributes": (lambda: b"\x08\x08" + field(7, field(1, empty(5))), "8388608 names"),
    "onnx weights": (lambda: b"\x08\x08" + field(7, empty(5)), "8388608 names"),
    "tensorflow nodes": (lambda: from_tensorflow("") + empty(1), "1048576 nodes"),
    "tensorflow inputs": (lambda: field(1, empty(3)), "8388608 names"),
    "tensorflow saved": (lambda: b"\x08\x01" + field(2, field(2, empty(1))), "1048576 nodes"),
    "tensorflow function": (
        lambda: (
            from_tensorflow('node { name: "y" op: "f" }')
            + field(2, field(1, field(1, field(1, b"f") + field(3, b"")) + empty(3)[: 10**7]))
        ),
        "1048576 nodes",
    ),
    "tensorflow cut": (lambda: switches(3)[:-3], "damaged"),
    "tensorflow cycle": (
        lambda: from_tensorflow('node { name: "y" op: "Neg" input: "y" }'),
        "depends on itself",
    ),
    "tensorflow recursion": (lambda: calling(1, 1), "nested more than 32"),
    "tensorflow doubling": (lambda: calling(40, 2), "more than"),
    "tensorflow nesting": (lambda: switches(5000), "nested more than 32"),
    "tensorflow huge": (lambda: from_tensorflow(HUGE), "cannot allocate"),
    "tensorflow long list": (lambda: unset_list(2**22 + 1, "stack"), "from 0 to 4194304 items"),
}


def printed(model):
    done = subprocess.run([sys.executable, "-c", PROGRAM], input=model, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


@pytest.mark.parametrize("name", MODELS)
def test_refused(name):
    make, message = MODELS[name]
    assert message in printed(make())


@pytest.mark.parametrize("reader", ["stack", "concat"])
def test_items_that_are_not_set_take_no_memory_of_their_own(reader):
    assert printed(unset_list(2**22, reader)) == "{'y:0': np.float32(0.0)}\n"
