"""ONNX's Conv and LSTM against onnxruntime."""

import itertools

from onnx_oracle import Case, array, check, check_invalid, data, each, run_reference, uniform


def conv(x, w, bias=True, dtype="float32", **options):
    return Case("Conv", data(x, dtype), data(w, dtype, 1), *([data(w[:1], dtype)] if bias else []), **options)


def conv_cases():
    for x, w in [((2, 3, 11), (5, 3, 4)), ((2, 3, 9, 8), (5, 3, 3, 2)), ((1, 2, 6, 5, 7), (3, 2, 2, 3, 2))]:
        n = len(x) - 2
        pads, strides, dilations = [1, 2, 0, 3, 1, 0][: 2 * n], [2, 3, 1][:n], [2, 1, 3][:n]
        yield conv(x, w, bias=False)
        yield conv(x, w, kernel_shape=w[2:], group=1, auto_pad="NOTSET", pads=pads)
        yield conv(x, w, strides=strides)
        yield conv(x, w, dilations=dilations)
        yield conv(x, w, pads=pads, strides=strides, dilations=dilations)
        for auto_pad in ["VALID", "SAME_UPPER", "SAME_LOWER"]:
            yield conv(x, w, auto_pad=auto_pad)
            yield conv(x, w, auto_pad=auto_pad, strides=strides)
            yield conv(x, w, auto_pad=auto_pad, dilations=dilations, oracle=run_reference)
    yield conv((2, 6, 9), (4, 3, 3), group=2, pads=[1, 1])
    yield conv((2, 4, 7, 6), (4, 1, 3, 3), group=4, pads=[1, 1, 1, 1], strides=[2, 1])
    yield conv((1, 3, 7, 6), (6, 1, 2, 3), group=3)
    yield conv((2, 17, 5, 6), (19, 17, 1, 1))
    yield conv((2, 3, 5), (4, 3, 1), pads=[2, 1], strides=[2])
    yield conv((2, 3, 8), (4, 3, 1), auto_pad="SAME_UPPER", strides=[2])
    yield conv((2, 3, 4), (4, 3, 4))
    yield conv((0, 3, 5), (4, 3, 2))
    yield conv((2, 1, 640), (34, 1, 256), bias=False, strides=[128])
    for length, stride in [(4, 1), (4, 2), (2, 2), (1, 1)]:  # Much of each window is padding.
        yield conv((1, 33, length), (17, 33, 3), pads=[1, 1], strides=[stride])
    yield from (conv((2, 2, 7), (3, 2, 3), dtype=dtype, pads=[1, 0]) for dtype in ["float16", "float64"])


@each(conv_cases())
def test_conv(case):
    check(case)


DIRECTIONS = ["forward", "reverse", "bidirectional"]


def lstm(given="B h c", lengths=None, steps=5, batch=3, size=4, hidden=6, dtype="float32", **options):
    """`given` lists the optional operands to pass: bias, initial h and c, and peepholes."""
    n = 2 if options.get("direction") == "bidirectional" else 1
    x, state = (steps, batch, size), (n, batch, hidden)
    if options.get("layout"):
        x, state = (batch, steps, size), (batch, n, hidden)
    shapes = {"X": x, "W": (n, 4 * hidden, size), "R": (n, 4 * hidden, hidden), "B": (n, 8 * hidden)}
    shapes |= {"lengths": None, "h": state, "c": state, "P": (n, 3 * hidden)}

    def operand(name):
        if name == "lengths":
            return lengths and array(lengths, "int32")
        # Small recurrent weights keep rounding errors from growing step by step.
        limit = {"R": 1 / hidden, "W": 2 / size}.get(name, 1)
        return uniform(shapes[name], dtype, -limit, limit, name) if name in f"X W R {given}".split() else None

    operands = [operand(name) for name in shapes]
    while operands[-1] is None:
        operands.pop()
    return Case(
        "LSTM", *operands, **{"outputs": ["Y", "Y_h", "Y_c"], "ulps": 64, "hidden_size": hidden, **options}
    )


def lstm_cases():
    yield from (lstm(given) for given in ["", "B", "h", "c", "P"])
    for outputs in [["Y"], ["", "Y_h"], ["", "", "Y_c"], ["Y", "", "Y_c"]]:
        yield lstm(outputs=outputs)
    yield lstm(steps=1, batch=1, size=128, hidden=128)
    yield lstm(steps=40, batch=2, size=33, hidden=17)
    yield lstm(layout=0)
    for direction in DIRECTIONS:
        yield lstm(direction=direction)
        yield lstm("B h c P", direction=direction)
        yield lstm("B h c P", direction=direction, layout=1, oracle=run_reference)
        yield lstm("", direction=direction, layout=1, oracle=run_reference)
        # Past its length a sequence gives zeros, and in reverse it starts from its own end.
        for lengths in [[5, 5, 5], [2, 5, 1], [3, 2, 3], [4, 0, 5]]:
            yield lstm(lengths=lengths, direction=direction)
        yield lstm(direction=direction, clip=0.4)
        yield lstm(direction=direction, input_forget=1)
    yield lstm("B h c P", [2, 5, 3], direction="bidirectional", clip=0.7, input_forget=1)


def activation_cases():
    yield lstm(activations=["Sigmoid", "Tanh", "Tanh"])
    yield lstm(activations=["Tanh", "Sigmoid", "Relu"])
    yield lstm(
        activations=["Sigmoid", "Relu", "Tanh", "Sigmoid", "Tanh", "Softsign"], direction="bidirectional"
    )
    for name in ["Softsign", "Softplus", "LeakyRelu", "HardSigmoid", "Elu"]:
        yield lstm(activations=["Sigmoid", name, "Tanh"])
    for name in ["LeakyRelu", "ThresholdedRelu", "Elu"]:
        yield lstm(activations=["Sigmoid", name, "Tanh"], activation_alpha=[0.3])
    for name, place in itertools.product(["Affine", "ScaledTanh", "HardSigmoid"], [0, 2]):
        names = ["Sigmoid", "Tanh"]
        names.insert(place, name)
        yield lstm(activations=names, activation_alpha=[0.3], activation_beta=[0.4])
    # Each function takes the next alpha and the next beta only if it has one.
    names = ["HardSigmoid", "LeakyRelu", "ScaledTanh"]
    yield lstm(activations=names, activation_alpha=[0.25, 0.1, 1.5], activation_beta=[0.45, 0.7])


@each([*lstm_cases(), *activation_cases()])
def test_lstm(case):
    check(case)


def replaced(case, index, operand):
    case.operands = (*case.operands[:index], operand, *case.operands[index + 1 :])
    return case


@each(
    [
        conv((1, 3, 8), (4, 2, 3)),
        conv((1, 3, 8), (4, 3, 3), group=0),
        conv((1, 4, 8), (3, 2, 3), group=2),
        conv((1, 3, 8), (4, 3, 3, 3)),
        conv((1, 3, 2), (4, 3, 5)),
        conv((1, 3, 8), (4, 3, 3), kernel_shape=[2]),
        conv((1, 3, 8), (4, 3, 3), strides=[0]),
        conv((1, 3, 8), (4, 3, 3), strides=[1, 1]),
        conv((1, 3, 8), (4, 3, 3), dilations=[0]),
        conv((1, 3, 8), (4, 3, 3), pads=[1]),
        lstm(hidden_size=5),
        lstm(lengths=[1, 6, 1]),
        lstm(lengths=[1, -1, 1]),
        lstm(lengths=[1, 1]),
        lstm(activations=["Sigmoid", "Tanh"]),
        replaced(lstm(), 0, data((5, 3, 7))),
        replaced(lstm(), 3, data((1, 24))),
        replaced(lstm(), 5, data((1, 2, 6))),
    ]
)
def test_invalid(case):
    check_invalid(case)
