"""What the node suite leaves out: older opsets, mixed attributes, constant operands and unknown sizes."""

import itertools

import numpy as np
from onnx_oracle import Case, arg, check, each, run_reference
from samples import data, uniform


class At(Case):
    def __init__(self, opset, op, *operands, **settings):
        super().__init__(op, *operands, opsets=[opset], **settings)

    def __str__(self):
        return f"{self.allowed[0]}-{super().__str__()}"

    def opsets(self):
        return self.allowed


X, IMAGE = uniform((2, 3, 4)), uniform((2, 4, 5, 7))
CEILED = {"ceil_mode": 1, "count_include_pad": 1}


def floats(*values):
    return arg(values, "float32")


@each(
    [
        At(7, "Clip", X, min=-1.0),
        At(7, "Clip", np.float32([-np.inf, 0, np.inf]), max=1.0),
        *(At(13, "Clip", np.array([-np.inf, 0, np.inf], dtype)) for dtype in ("float32", "float64")),
        *(
            At(19, "AveragePool", IMAGE, kernel_shape=[2, 3], strides=[2, 3], pads=pads, ulps=8, **CEILED)
            for pads in ([0, 1, 0, 0], [1, 0, 0, 0], [0, 2, 0, 1])
        ),
        At(7, "Slice", X, starts=[1, -3], ends=[9, -1], axes=[0, 2]),
        At(7, "Pad", X, pads=[0, 1, 2, 0, 0, 1], value=2.5),
        At(7, "TopK", X, k=2, axis=1, outputs=("y", "i")),
        At(7, "Upsample", IMAGE, scales=[1.0, 1, 2, 1.5], mode="linear", ulps=8),
        At(9, "Upsample", IMAGE, floats(1, 1, 2.5, 3)),
        At(10, "Resize", IMAGE, floats(1, 1, 0.6, 1.7)),
        At(11, "Split", X, split=[1, 3], axis=-1, outputs=("a", "b")),
        At(11, "Squeeze", X[:, :1], axes=[-2]),
        At(11, "Unsqueeze", X, axes=[4, 0]),
        At(11, "ReduceSum", X, axes=[0, -1], keepdims=0, ulps=8),
        At(11, "ReduceLogSumExp", X, axes=[1], ulps=8),
        *(
            At(11, op, X, axis=axis, ulps=8)
            for op in ("Softmax", "LogSoftmax", "Hardmax")
            for axis in (0, 1, 2)
        ),
        At(9, "BatchNormalization", IMAGE, *(uniform([4], low=1, seed=seed) for seed in range(4)), ulps=8),
        At(9, "Scatter", X, arg([[[2, 0]]]), X[:1, :1, :2] + 9, axis=2),
        At(10, "Dropout", X, ratio=0.3),
        At(13, "GatherElements", X, arg([[[3, -1], [0, 1]]]), axis=2),
        At(13, "ScatterND", X, arg([[1, -1], [0, 0]]), X[0, :2]),
        At(19, "Pad", X, arg([0, 2, 3, 0, 1, 4]), mode="wrap"),
        *(At(13, op, uniform([99], low=-30, high=30), ulps=8) for op in ("Atan", "Sinh", "Cosh", "Asinh")),
        *(
            At(13, op, np.float32([-2, -1, -1e-9, 0, 0.3, 0.9999, 1, 1e20]), ulps=8)
            for op in ("Asin", "Acos", "Acosh", "Atanh")
        ),
        *(
            At(17, "DFT", uniform((2, n, 1), low=-0.1, high=0.1), onesided=1, ulps=64, oracle=run_reference)
            for n in (131, 400, 4096)
        ),
    ]
)
def test_forms(case):
    check(case)


PADS = [{}, {"pads": [1, 0, 1, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]


@each(
    At(19, op, IMAGE, kernel_shape=[3, 2], strides=strides, ceil_mode=ceil, ulps=8, **pads, **more)
    for op, more in [
        ("MaxPool", {"outputs": ("y", "i")}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {}),
    ]
    for strides, ceil, pads in itertools.product([[1, 1], [3, 2]], [0, 1], PADS)
    if not (ceil and "auto_pad" in pads)
)
def test_pools(case):
    check(case)


@each(
    At(
        13,
        "ConvTranspose",
        data((2, 4, 3, 5)),
        data((4, 3, 3, 4), seed=1),
        data([3 * group]),
        group=group,
        **steps,
        **pads,
    )
    for group, pads in itertools.product([1, 2], [*PADS, {"output_padding": [1, 0]}])
    for steps in [{"strides": [2, 1]}, {"strides": [2, 3], "dilations": [2, 2]}]
)
def test_transposed_convolutions(case):
    check(case)


@each(
    At(
        13,
        "Conv",
        data((2, channels, 6, width)),
        data((channels, 1, 3, taps), seed=1),
        data([channels]),
        group=channels,
        **steps,
        **pads,
    )
    for (channels, width, taps), pads in itertools.product([(3, 30, 5), (20, 9, 2), (40, 60, 3)], PADS[:3])
    for steps in [{}, {"strides": [2, 3]}, {"dilations": [2, 2]}]
    if not ("dilations" in steps and "auto_pad" in pads)
)
def test_depthwise_convolutions(case):
    check(case)


@each(
    At(13, "Conv", data((2, 24, 4, 70)), data((10, 24, *kernel), seed=1), strides=[1, step], pads=[pad] * 4)
    for kernel, step, pad in itertools.product([(1, 1), (3, 3), (2, 5)], [1, 2], [0, 1])
)
def test_convolutions_that_read_their_input_in_place(case):
    check(case)


@each(
    At(19, "Resize", IMAGE, None, *size, mode=mode, coordinate_transformation_mode=mapping, ulps=64)
    for size in [(floats(1, 1, 2, 1.5),), (None, arg([2, 4, 3, 16]))]
    for mode in ("nearest", "linear", "cubic")
    for mapping in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
)
def test_resizing(case):
    check(case)


def recurrent(op, gates, direction, **attributes):
    count = 2 if direction == "bidirectional" else 1
    shapes = [(5, 3, 4), (count, gates * 6, 4), (count, gates * 6, 6), (count, gates * 12), (count, 3, 6)]
    x, w, r, b, h = (uniform(shape, low=-1, high=1) for shape in shapes)
    lengths = np.int32([5, 2, 4])
    return At(
        14,
        op,
        x,
        w,
        r,
        b,
        lengths,
        h,
        hidden_size=6,
        direction=direction,
        outputs=("y", "h"),
        ulps=32,
        **attributes,
    )


@each(
    recurrent(op, gates, direction, **attributes)
    for op, gates, attributes in [("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1})]
    for direction in ("forward", "reverse", "bidirectional")
)
def test_recurrent_layers(case):
    check(case)


def bytes_of(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


@each(
    At(
        13,
        op,
        bytes_of(left, a),
        bytes_of(right, b, 1),
        bytes_of((), a, 2),
        bytes_of(zeros, b, 3),
        oracle=run_reference,
        **more,
    )
    for a, b in itertools.product(["uint8", "int8"], repeat=2)
    for op, left, right, zeros, more in [
        ("MatMulInteger", (2, 70, 131), (131, 45), (45,), {}),
        ("MatMulInteger", (3, 1, 7), (3, 7, 600), (), {}),
        ("ConvInteger", (1, 80, 5, 4), (6, 40, 3, 3), (), {"group": 2, "pads": [1] * 4}),
        ("ConvInteger", (1, 4, 5, 4), (6, 4, 3, 3), (), {"pads": [1] * 4}),
    ]
)
def test_integer_products_are_exact(case):
    check(case)
