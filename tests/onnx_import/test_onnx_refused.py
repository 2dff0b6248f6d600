"""Damaged models, and models that need what Hilt lacks, get typed errors."""

import time

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_oracle import (
    FED,
    Case,
    arg,
    array,
    assert_same,
    data,
    declare,
    each,
    graph,
    load,
    model,
    node,
    run_hilt,
)

import hilt
from hilt.errors import InvalidArgumentError, NotFoundError, OpError, UnimplementedError

DOMAIN = "org.example"
X = data((2, 3))


def small(nodes, initializers=None, outputs="y", **options):
    return model(
        nodes,
        [declare("x", shape=[2, 3])],
        [declare(name) for name in outputs.split()],
        initializers,
        **options,
    )


def adding(w):
    return small([node("Add", "x w", "y")], {"w": w})


def made_up(op, inputs, outputs):
    return node(op, inputs, outputs, domain=DOMAIN)


def test_a_missing_file(tmp_path):
    with pytest.raises(NotFoundError, match=r"absent\.onnx"):
        hilt.load(tmp_path / "absent.onnx")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"not a model\n",
        bytes(64),
        b"\xff" * 64,
        b"\x3a\xff\xff\xff\xff\x0f",
        np.random.default_rng(0).bytes(999),
    ],
    ids=["empty", "text", "zeros", "endless-number", "huge-length", "noise"],
)
def test_garbage(content, tmp_path):
    (path := tmp_path / "garbage.onnx").write_bytes(content)
    with pytest.raises(InvalidArgumentError):
        hilt.load(content)
    with pytest.raises(InvalidArgumentError, match=r"garbage\.onnx"):
        hilt.load(path)


def test_every_truncation():
    whole = adding(X).SerializeToString()
    for length in range(len(whole)):  # The last field is the opset, without which a model means nothing.
        with pytest.raises(InvalidArgumentError):
            hilt.load(whole[:length])
            pytest.fail(f"accepted {length} of {len(whole)} bytes")


def test_a_changed_byte_gives_a_result_or_a_typed_error():
    whole, refused = adding(X).SerializeToString(), 0
    for index in range(len(whole)):
        for flip in [0x01, 0x08, 0x80]:
            changed = whole[:index] + bytes([whole[index] ^ flip]) + whole[index + 1 :]
            try:
                with hilt.Session(loaded := hilt.load(changed)) as sess:
                    sess.run(list(loaded.outputs.values()), dict.fromkeys(loaded.inputs.values(), X))
            except OpError as error:
                assert type(error).__name__ != "InternalError", f"byte {index} ^ {flip}: {error}"
                refused += 1
    assert 0 < refused < 3 * len(whole)


def tensor(dims, data_type=TensorProto.FLOAT, **content):
    return TensorProto(name="w", dims=dims, data_type=data_type, **content)


def choose(then, otherwise, outputs="y"):
    def branch(nodes):
        return graph(nodes, [], [declare(name) for name in nodes[-1].output])

    return node("If", "p", outputs, then_branch=branch(then), else_branch=branch(otherwise))


TRUE = {"p": np.array(True)}
MALFORMED = {
    "cycle": small([node("Add", "x b", "a"), node("Neg", "a", "b"), node("Neg", "b", "y")]),
    "own-input": small([node("Add", "x y", "y")]),
    "cycle-through-a-branch": small([choose([node("Neg", "y", "a")], [node("Neg", "x", "b")])], TRUE),
    "undefined-input": small([node("Add", "x nowhere", "y")]),
    "undefined-output": small([node("Neg", "x", "a")]),
    "defined-twice": small([node("Neg", "x", "y"), node("Abs", "x", "y")]),
    "name-from-the-other-branch": small([choose([node("Neg", "b", "a")], [node("Neg", "x", "b")])], TRUE),
    "too-few-branch-outputs": small([choose([node("Neg", "x", "a")], [node("Neg", "x", "b")], "z y")], TRUE),
    "no-branches": small([node("If", "p", "y")], TRUE),
    "too-many-inputs": small([node("Neg", "x x", "y")]),
    "too-many-outputs": small([node("Neg", "x", "a y")]),
    "required-input-left-out": small([helper.make_node("Add", ["x", ""], ["y"])]),
    "constant-without-a-value": small([node("Constant", "", "y")]),
    "short-raw-data": adding(tensor([2, 3], raw_data=bytes(20))),
    "long-raw-data": adding(tensor([2, 3], raw_data=bytes(28))),
    "ragged-raw-data": adding(tensor([2, 3], raw_data=bytes(25))),
    "short-typed-data": adding(tensor([2, 3], float_data=[1.0])),
    "no-data": adding(tensor([2, 3])),
    "negative-sizes": adding(tensor([-2, -3], raw_data=bytes(24))),
    "huge-shape": adding(tensor([2**40], raw_data=bytes(24))),
    "shape-that-overflows-to-zero": adding(tensor([2**32, 2**32], raw_data=b"")),
    "bytes-that-overflow-to-four": adding(tensor([2**62 + 1], raw_data=bytes(4))),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed(name):
    started = time.monotonic()
    with pytest.raises(InvalidArgumentError):
        run_hilt(MALFORMED[name], {"x": X})
    assert time.monotonic() - started < 5


UNUSABLE = {
    "unknown-dtype": adding(tensor([2, 3], 999, raw_data=bytes(24))),
    "attribute-of-the-wrong-type": small([node("Softmax", "x", "y", axis="last")]),
    "huge-constant": small([node("ConstantOfShape", "s", "y")], {"s": array([2**30, 2**30], "int64")}),
    "overflowing-constant": small([node("ConstantOfShape", "s", "y")], {"s": array([2**40, 2**40], "int64")}),
    "huge-expansion": small([node("Expand", "x s", "y")], {"s": array([2**56, 2, 3], "int64")}),
    "huge-padding": small([node("Pad", "x s", "y")], {"s": array([0, 2**63 - 1, 0, 2**63 - 1], "int64")}),
    "huge-input": model([node("Neg", "x", "y")], [declare("x", shape=[2**62, 2**62])], [declare("y")]),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_unusable(name):
    started = time.monotonic()
    with pytest.raises(OpError) as caught:
        run_hilt(UNUSABLE[name], {"x": X})
    assert type(caught.value).__name__ != "InternalError"
    assert time.monotonic() - started < 5


def test_an_undefined_name_is_named():
    with pytest.raises(InvalidArgumentError, match="nowhere"):
        run_hilt(MALFORMED["undefined-input"], {"x": X})


@pytest.fixture
def lacking():
    nodes = [
        node("Neg", "x", "fine"),
        made_up("Wobble", "fine", "a"),
        made_up("Frobnicate", "a", "b extra"),
        made_up("Wobble", "b", "c"),
        node("Abs", "c", "y"),
        made_up("Twiddle", "x", "z"),
    ]
    proto = small(nodes, outputs="fine y z", domains=[DOMAIN])
    proto.graph.value_info.append(declare("c", shape=[2, 3]))
    return load(proto)


def test_unsupported_ops_are_listed_once_each_in_order(lacking):
    listed = lacking.unsupported_ops()
    assert isinstance(listed, list)
    for entry, op in zip(listed, ["Frobnicate", "Twiddle", "Wobble"], strict=True):
        assert op in entry


def test_a_run_names_every_missing_op_that_it_needs(lacking):
    with hilt.Session(lacking) as sess:
        for fetches, needed in [
            ("y", "Frobnicate Wobble"),
            ("z", "Twiddle"),
            (["y", "z"], "Frobnicate Twiddle Wobble"),
        ]:
            with pytest.raises(UnimplementedError) as caught:
                sess.run(fetches, {"x": X})
            assert [
                op for op in ["Frobnicate", "Twiddle", "Wobble"] if op in str(caught.value)
            ] == needed.split()


def test_a_run_that_needs_no_missing_op_works(lacking):
    with hilt.Session(lacking) as sess:
        assert_same(sess.run("fine", {"x": X}), -X)
        assert_same(sess.run("y", {"c": X}), abs(X))


def test_an_op_of_another_domain_is_not_the_standard_op_of_that_name():
    proto = small([made_up("Relu", "x", "y")], domains=[DOMAIN])
    assert len(load(proto).unsupported_ops()) == 1
    with pytest.raises(UnimplementedError, match="Relu"):
        run_hilt(proto, {"x": X})


def test_a_missing_op_inside_a_branch():
    nodes = [node("Abs", "x", "fine"), choose([made_up("Wobble", "x", "a")], [node("Neg", "x", "b")])]
    inputs = [declare("x", shape=[2, 3]), declare("p", bool, [])]
    loaded = load(model(nodes, inputs, [declare("y")], domains=[DOMAIN]))
    (entry,) = loaded.unsupported_ops()
    assert "Wobble" in entry
    with hilt.Session(loaded) as sess:
        with pytest.raises(UnimplementedError, match="Wobble"):
            sess.run("y", {"x": X, "p": True})
        assert_same(sess.run("fine", {"x": X}), abs(X))


def check_unimplemented(case, opset, word):
    """The node is an error that holds `word`, but only for a run that needs it."""
    proto, feeds = case.build(opset, FED)
    proto.graph.node.append(node("Identity", "x0", "fine"))
    loaded = load(proto)
    (entry,) = loaded.unsupported_ops()
    assert case.op in entry
    with hilt.Session(loaded) as sess:
        with pytest.raises(UnimplementedError, match=word):
            sess.run("y", feeds)
        assert_same(sess.run("fine", feeds), feeds["x0"])


CONV = data((1, 2, 5)), data((3, 2, 2))
LSTM = data((2, 1, 3)), data((1, 8, 3)), data((1, 8, 2))


@each(
    [
        Case("Relu", X, flavour=1),
        Case("Add", X, X, flavour=0),
        Case("Identity", X, flavour="plain"),
        Case("Reshape", X, arg([6]), flavour=[1]),
        Case("Softmax", X, axis=0, flavour=0.5),
        Case("Gemm", X, X, transB=1, flavour=1),
        Case("Conv", *CONV, flavour=1),
        Case("LSTM", *LSTM, hidden_size=2, flavour=1),
    ]
)
def test_an_unknown_attribute_is_not_ignored(case):
    check_unimplemented(case, 18, "flavour")


@pytest.mark.parametrize(
    ("case", "opset", "word"),
    [
        (Case("Pad", X, arg([1, 0, 0, 1]), mode="sideways"), 18, "sideways"),
        (Case("Conv", *CONV, auto_pad="SAME_MIDDLE"), 18, "SAME_MIDDLE"),
        (Case("LSTM", *LSTM, hidden_size=2, direction="sideways"), 18, "sideways"),
        (Case("LSTM", *LSTM, hidden_size=2, activations=["Sigmoid", "Wobble", "Tanh"]), 18, "Wobble"),
        (Case("LSTM", *LSTM, hidden_size=2, layout=2), 18, "layout"),
        (Case("Cast", X, to=TensorProto.COMPLEX64), 18, "Cast"),
        (Case("LSTM", *(x.astype("float64") for x in LSTM), hidden_size=2), 18, "float64"),
        (Case("Gemm", *[data((2, 2), "uint32")] * 2, alpha=-1.0), 18, "alpha"),
        # These were attributes in earlier opsets.
        (Case("ReduceMean", X, axes=[1]), 18, "axes"),
        (Case("ReduceSum", X, axes=[1]), 13, "axes"),
        (Case("Squeeze", data((1, 3, 1)), axes=[0]), 13, "axes"),
    ],
    ids=str,
)
def test_an_unsupported_attribute_value_is_not_ignored(case, opset, word):
    check_unimplemented(case, opset, word)
