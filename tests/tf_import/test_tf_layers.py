"""TensorFlow's neural network ops, and whole Keras models."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from samples import FLOATS, INF, SIGNED, array, data, extremes, uniform
from tf_graphs import (
    BOTH,
    INDICES,
    RANKED,
    WIDE,
    Case,
    apply,
    arg,
    check,
    check_invalid,
    check_saved_model,
    each,
    grid,
    op,
)

PADDINGS = ["SAME", "VALID"]
DEPTHWISE_BACK = "DepthwiseConv2dNativeBackpropInput"
# For results of several roundings, in which terms of about 1 may cancel.
CLOSE = {"ulps": 16, "atol": 16}


def activations():
    for dtype in FLOATS:
        x = np.concatenate([extremes(dtype), uniform((30,), dtype, -20, 20)])
        yield from (op(kind, x) for kind in ["Relu", "Relu6"])
        yield from (op("LeakyRelu", x, ulps=1, **attrs) for attrs in [{}, {"alpha": 1.5}, {"alpha": -0.5}])
        yield from (op(kind, x, ulps=4, atol=2) for kind in ["Elu", "Selu", "Softplus", "Softsign"])
    for dtype in SIGNED:
        yield from (op(kind, data((20,), dtype)) for kind in ["Relu", "Relu6"])
    for kind in "Softmax", "LogSoftmax":
        for dtype in WIDE:
            for shape in (5,), (2, 3, 7), (0, 3), (2, 1):
                yield op(kind, uniform(shape, dtype), ulps=8, atol=2)
        yield op(kind, array([[1000, 999, -INF], [-INF] * 3, [INF, 0, 1]]), ulps=8, atol=2)


def biases_losses_and_ranks():
    for dtype in "float16", "float32", "int32":
        for shape in (2, 3), (2, 3, 3), (2, 3, 4, 3), (1, 3, 2, 2, 3), (0, 3):
            x, bias = data(shape, dtype), data((3,), dtype)
            yield op("BiasAddV1", x, bias)
            for layout in ["NHWC", "NCHW"][: x.ndim - 1]:
                yield op("BiasAdd", x, bias, data_format=layout)
    for dtype, index in zip(WIDE, INDICES, strict=True):
        yield from (op("L2Loss", data(shape, dtype)) for shape in [(), (0,), (3, 4)])
        logits = uniform((4, 5), dtype)
        for shape in (4, 5), (1, 5):
            yield op("SoftmaxCrossEntropyWithLogits", logits, uniform(shape, dtype, 0, 0.4), **CLOSE)
        for scale in 1, 300:
            yield op(
                "SparseSoftmaxCrossEntropyWithLogits", logits * scale, array([0, 4, 2, 2], index), **CLOSE
            )
        scores = array([[1, 2, 2, 0], [1, 2, 2, 0], [3, 3, 3, 3], [0, INF, 1, 2], [1, 2, 3, 4], [4, 3, 2, 1]])
        for k in 0, 1, 2, 9:
            yield op("InTopKV2", scores, array([2, 0, 3, 1, 4, 1], index), arg(k, index))
    for dtype in "float16", "float32", "int32", "uint8":
        yield from (op("TopKV2", data((2, 3, 12), dtype), k) for k in [0, 1, 5, 12])
    yield op("TopKV2", data((12,)), arg(3, "int64"), index_type="int64")
    yield op("TopKV2", data((12,)), 1, sorted=False)
    yield op("TopKV2", data((0, 4)), 2)


def both_layouts(kind, *inputs, images=(0,), sizes=(), reference=None, **attrs):
    """The op with channels last, and with channels first, for which the CPU mostly has no kernel.

    `images` and `sizes` are the positions of the operands that have a layout.
    """
    last = op(kind, *inputs, reference=reference, **attrs)
    rank = inputs[images[0]].ndim
    order = [0, rank - 1, *range(1, rank - 1)]

    def moved(values):
        return np.reshape(values, (rank, -1))[order].ravel().tolist()

    def by_transposing(*tensors):
        back = np.argsort(order).tolist()
        tensors = [tf.transpose(t, back) if at in images else t for at, t in enumerate(tensors)]
        tensors = [inputs[at] if at in sizes else t for at, t in enumerate(tensors)]
        first, *rest = tf.nest.flatten(last.reference(*tensors))
        return [tf.transpose(first, order), *rest]

    operands = [
        x.transpose(order) if at in images else moved(x) if at in sizes else x for at, x in enumerate(inputs)
    ]
    attrs = {key: moved(value) if isinstance(value, list) else value for key, value in attrs.items()}
    layout = "CHANNELS_FIRST" if kind == "Conv" else {4: "NCHW", 5: "NCDHW"}[rank]
    return last, op(kind, *operands, reference=by_transposing, data_format=layout, **attrs)


def window(strides, dilations, padding):
    attrs = {"strides": [1, *strides, 1], "dilations": [1, *dilations, 1], "padding": padding}
    if padding == "EXPLICIT":
        attrs["explicit_paddings"] = [0, 0, *[2, 1, 0, 3, 1, 0][: 2 * len(strides)], 0, 0]
    return attrs


def dilated(w, dilations):
    """The filter with zeros between its taps."""
    w = tf.get_static_value(w)
    wide = np.zeros([(n - 1) * d + 1 for n, d in zip(w.shape, dilations, strict=False)] + list(w.shape[-2:]))
    wide[tuple(slice(None, None, d) for d in dilations)] = w
    return tf.constant(wide.astype(w.dtype))


def plain_convolution(strides, dilations, padding, explicit_paddings=None, depthwise=False):
    """Any convolution from the plainest ones: in 2-D or 3-D, without groups or dilations."""

    def reference(x, w):
        w = dilated(w, dilations[1:-1])
        if depthwise:
            w = tf.reshape(w, [*w.shape[:2], 1, -1])
        if explicit_paddings:
            x = tf.pad(x, np.reshape(explicit_paddings, (-1, 2)))
        convolve = {4: tf.nn.conv2d, 5: tf.nn.conv3d}[x.shape.rank]
        groups = x.shape[-1] // w.shape[-2]
        parts = zip(tf.split(x, groups, -1), tf.split(w, groups, -1), strict=True)
        return tf.concat(
            [convolve(a, b, strides, padding.replace("EXPLICIT", "VALID")) for a, b in parts], -1
        )

    return reference


SIZES, TAPS = (7, 8, 6), (3, 2, 2)
STEPS = [((1, 1, 1), (1, 1, 1)), ((2, 3, 1), (1, 1, 1)), ((1, 1, 1), (2, 3, 2)), ((2, 2, 2), (2, 1, 2))]


def windows(rank, explicit):
    for strides, dilations in STEPS:
        for padding in PADDINGS + ["EXPLICIT"] * explicit:
            yield window(strides[:rank], dilations[:rank], padding)


def convolutions():
    for kind, rank in ("Conv2D", 2), ("Conv3D", 3), ("Conv", 2), ("Conv", 3):
        for number, attrs in enumerate(windows(rank, explicit=rank < 3)):
            groups = 1 + number // 2 % 2 * (kind != "Conv3D")
            x, w = data((2, *SIZES[:rank], 4)), data((*TAPS[:rank], 4 // groups, 6))
            extra = {"groups": groups} if kind == "Conv" else {}
            yield from both_layouts(kind, x, w, reference=plain_convolution(**attrs), **attrs, **extra)
    same = window((1, 1), (1, 1), "SAME")
    for dtype in "float16", "float64", "int32":
        yield op("Conv2D", data((1, 4, 5, 2), dtype), data((2, 2, 2, 3), dtype), **same)
    for x, w in ((0, 4, 5, 2), (3, 3, 2, 3)), ((1, 2, 2, 2), (5, 5, 2, 1)), ((2, 3, 3, 4), (1, 1, 4, 2)):
        yield op("Conv2D", data(x), data(w), **same)
    yield op("Conv", data((2, 3, 4, 5, 2)), data((2, 2, 2, 3)), batch_dims=2, **same)
    for number, attrs in enumerate(windows(2, explicit=True)):
        attrs["strides"][2] = attrs["strides"][1]
        x, w = data((2, 7, 8, 3)), data((3, 2, 3, 1 + number % 2))
        reference = plain_convolution(**attrs, depthwise=True)
        yield from both_layouts("DepthwiseConv2dNative", x, w, reference=reference, **attrs)


def transposed_convolutions():
    for kind, rank in ("Conv2DBackpropInput", 2), ("Conv3DBackpropInputV2", 3), (DEPTHWISE_BACK, 2):
        for attrs in windows(rank, explicit=rank == 2):
            if kind == DEPTHWISE_BACK:
                attrs["strides"][2] = attrs["strides"][1]
            sizes, w = [2, *SIZES[:rank], 3], data((*TAPS[:rank], 3, 2))
            forward = plain_convolution(**attrs, depthwise=kind == DEPTHWISE_BACK)
            with tf.Graph().as_default():
                shape = tuple(forward(tf.zeros(sizes), tf.constant(w)).shape)

            def reference(sizes, w, dy, kind=kind, attrs=attrs):
                plain = attrs | {"dilations": [1] * dy.shape.rank}
                return apply(kind, sizes, dilated(w, attrs["dilations"][1:-1]), dy, **plain)

            yield from both_layouts(
                kind, sizes, w, data(shape), images=[2], sizes=[0], reference=reference, **attrs
            )
    w, dy = data((3, 3, 2, 4)), data((2, 4, 3, 4))
    yield op("Conv2DBackpropInput", [7, 6], w, dy, strides=[1, 2, 2, 1], padding="SAME")


def composed_convolutions():
    line, image = [data((2, 9, 3)), data((3, 3, 2))], [data((2, 9, 8, 3)), data((3, 2, 3, 2))]
    for padding in PADDINGS:
        for name, fn, operands in [
            ("conv1d", lambda x, w, padding: tf.nn.conv1d(x, w, 2, padding), line),
            ("atrous_conv2d", lambda x, w, padding: tf.nn.atrous_conv2d(x, w, 2, padding), image),
            (
                "depthwise_conv2d",
                lambda x, w, p: tf.nn.depthwise_conv2d(x, w, [1] * 4, p, None, [2, 3]),
                image,
            ),
        ]:
            # These read the sizes of the filter as they build.
            yield Case(
                name, lambda x, p, fn=fn, w=operands[1]: fn(x, w, p), operands[0], padding, forms=RANKED
            )


def pools():
    image, volume = data((2, 7, 8, 4)), data((1, 5, 6, 4, 2))
    for padding in PADDINGS:
        for size, strides in ((2, 2, 2), (2, 2, 2)), ((3, 2, 1), (1, 3, 2)), ((5, 4, 4), (2, 1, 1)):
            flat = {"ksize": [1, *size[:2], 1], "strides": [1, *strides[:2], 1], "padding": padding}
            deep = {"ksize": [1, *size, 1], "strides": [1, *strides, 1], "padding": padding}
            yield from both_layouts("MaxPool", image, **flat)
            yield from both_layouts("AvgPool", image, ulps=2, **flat)
            yield from both_layouts("MaxPool3D", volume, **deep)
            yield from both_layouts("AvgPool3D", volume, ulps=2, **deep)
            yield from both_layouts(
                "MaxPoolV2", image, flat["ksize"], flat["strides"], sizes=[1, 2], padding=padding
            )
            for batch in BOTH:
                yield op("MaxPoolWithArgmax", image, include_batch_in_index=batch, **flat)
        for strides, rates in STEPS:
            attrs = {"strides": [1, *strides[:2], 1], "rates": [1, *rates[:2], 1], "padding": padding}
            yield op("Dilation2D", image, data((3, 2, 4)), **attrs)
            yield op("ExtractImagePatches", image, ksizes=[1, 3, 2, 1], **attrs)
        yield op("MaxPool", image, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding=padding)
    attrs = {"ksize": [1, 3, 3, 1], "strides": [1, 2, 2, 1]}
    pads = [0, 0, 2, 1, 0, 2, 0, 0]
    yield from both_layouts("MaxPool", image - 5, padding="EXPLICIT", explicit_paddings=pads, **attrs)
    for dtype in "float16", "float64", "int32", "uint8":
        yield op("MaxPool", data((1, 4, 5, 2), dtype), padding="SAME", **attrs)
    yield from (op(kind, image[:0], padding="SAME", **attrs) for kind in ["MaxPool", "AvgPool"])


def normalisations():
    x = uniform((2, 3, 4, 6))
    yield op("LRN", x, **CLOSE)
    for attrs in grid(depth_radius=[0, 2], bias=[2.0], alpha=[0.1], beta=[0.5, 0.75, 1.0]):
        yield op("LRN", x, **attrs, **CLOSE)
    scale, offset, mean = (uniform((6,), seed=seed) for seed in range(3))
    statistics, none = [mean, uniform((6,), low=0.5)], [data((0,))] * 2
    for kind in "FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3":
        for given, attrs in [
            (statistics, {"is_training": False}),
            (statistics, {"is_training": False, "epsilon": 0.1}),
            (none, {}),
            (statistics, {"exponential_avg_factor": 0.25, "epsilon": 0.1}),
        ]:
            yield from both_layouts(kind, x, scale, offset, *given, outputs=3, **attrs, **CLOSE)
    for training in BOTH:
        attrs = {"is_training": training, "outputs": 3, **CLOSE}
        yield op("FusedBatchNormV3", x.astype("float16"), scale, offset, *statistics, **attrs)
        for layout in "NDHWC", "NCDHW":
            volume = uniform((2, 6, 2, 2, 6))
            yield op("FusedBatchNormV3", volume, scale, offset, *statistics, data_format=layout, **attrs)


def recurrent_cells():
    def values(*shapes):
        return [uniform(shape, low=-1, high=1, seed=seed) for seed, shape in enumerate(shapes)]

    x, *rest = values((5, 2, 3), (2, 4), (2, 4), (7, 16), (4,), (4,), (4,), (16,))
    for attrs in {}, {"cell_clip": -1.0, "use_peephole": True}, {"cell_clip": 0.3}:
        for bias in {}, {"forget_bias": 0.25}:
            yield op("LSTMBlockCell", x[0], *rest, **attrs, **bias, **CLOSE)
            yield op("BlockLSTM", arg(5, "int64"), x, *rest, **attrs, **bias, **CLOSE)
        yield op("BlockLSTMV2", arg(5, "int64"), x, *rest, **attrs, **CLOSE)

    def short(*tensors):  # after the last step, only the cell state and the output are defined
        outputs = apply("BlockLSTM", *tensors)
        return outputs.cs, outputs.h

    yield Case("BlockLSTM", short, arg(3, "int64"), x, *rest, **CLOSE)
    yield op("GRUBlockCell", *values((2, 3), (2, 4), (7, 8), (7, 4), (8,), (4,)), **CLOSE)


@each(
    activations,
    biases_losses_and_ranks,
    convolutions,
    transposed_convolutions,
    composed_convolutions,
    pools,
    normalisations,
    recurrent_cells,
)
def test_ops(group):
    check(group())


def test_invalid_operands():
    x, valid = data((1, 4, 4, 3)), {"strides": [1] * 4, "padding": "VALID"}
    check_invalid(
        [
            op("BiasAdd", x, data((4,))),
            op("TopKV2", x, 4),
            op("TopKV2", x, -1),
            op("SparseSoftmaxCrossEntropyWithLogits", data((2, 3)), [0, 3]),
            op("Conv2D", x, data((2, 2, 2, 1)), **valid),
            op("Conv2D", x, data((6, 6, 3, 1)), **valid),
            op("Conv2D", x[0], data((2, 2, 3, 1)), **valid),
            op("DepthwiseConv2dNative", x, data((2, 2, 2, 1)), **valid),
            op("Conv2DBackpropInput", [1, 9, 9, 2], data((2, 2, 2, 3)), x, **valid),
            op("MaxPool", x[0], ksize=[1, 2, 2, 1], **valid),
            op("FusedBatchNormV3", x, *[data((2,))] * 4, is_training=False, outputs=1),
        ]
    )


def attention(x):
    y = keras.layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    return keras.layers.Dense(3, activation="gelu")(keras.layers.LayerNormalization()(x + y))


def conv_net(x):
    x = keras.layers.BatchNormalization()(keras.layers.Conv2D(4, 3, padding="same", activation="relu")(x))
    x = keras.layers.MaxPool2D()(keras.layers.SeparableConv2D(3, 2)(x))
    x = keras.layers.Dropout(0.5)(keras.layers.Conv2DTranspose(2, 3, strides=2)(x))
    return keras.layers.Dense(3, activation="softmax")(keras.layers.GlobalAveragePooling2D()(x))


def masked(x):
    return keras.layers.Bidirectional(keras.layers.LSTM(3, return_sequences=True))(keras.layers.Masking()(x))


MODELS = {
    "lstm": (lambda x: keras.layers.LSTM(3, return_state=True)(x), (None, 4)),
    "gru": (lambda x: keras.layers.GRU(3, return_sequences=True, go_backwards=True)(x), (None, 4)),
    "masked": (masked, (None, 4)),
    "attention": (attention, (None, 4)),
    "conv_net": (conv_net, (None, 6, 3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_keras_models(name, tmp_path):
    layers, shape = MODELS[name]
    x = keras.Input(shape)
    model = keras.Model(x, layers(x))
    for seed, weight in enumerate(model.weights):
        weight.assign(
            uniform(tuple(weight.shape), low=0.1 if "variance" in weight.name else -1, high=1, seed=seed)
        )
    model.export(tmp_path, verbose=False)
    first, second = uniform((2, 5, *shape[1:])), uniform((1, 7, *shape[1:]))
    first[0, 3:] = first[1, 1] = 0
    check_saved_model(tmp_path, [first], [second], ulps=64, atol=64)  # errors add up over layers and steps
