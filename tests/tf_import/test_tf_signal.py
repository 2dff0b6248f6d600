"""Complex numbers, which Hilt holds as pairs of floats, Fourier transforms and audio features."""

from functools import partial

import numpy as np
import tensorflow as tf
from samples import INF, array, data, uniform
from tf_graphs import BOTH, RANKED, SIZED, Case, arg, check, check_invalid, each, grid, op

COMPLEX = {"float32": "complex64", "float64": "complex128"}


def numbers(shape, dtype="float32", seed=0, maker=data):
    return np.asarray(
        maker(shape, dtype, seed=seed) + 1j * maker(shape, dtype, seed=seed + 9), COMPLEX[dtype]
    )


def arithmetic():
    for real, both in COMPLEX.items():
        z, w = numbers((3, 1, 2), real), numbers((4, 2), real, 1, uniform)
        yield op("Complex", data((3, 1), real), data((2,), real), Tout=both)
        for x in z, numbers((), real), numbers((0, 3), real), array([0, -1, 1j, 3e30 + 4e30j, -INF], both):
            yield from (op(kind, x, Tout=real) for kind in ["Real", "Imag"])
            yield from (op(kind, x, Tout=real, ulps=4) for kind in ["ComplexAbs", "Angle"])
            yield from (op(kind, x) for kind in ["Conj", "Neg"])
        yield op("Exp", z, ulps=8)
        for other in w, numbers((), real, 2):
            yield from (op(kind, z, other) for kind in ["Add", "AddV2", "Sub"])
            yield from (op(kind, z, other, ulps=4, atol=8) for kind in ["Mul", "RealDiv"])
        for dtype in "float32", "float64", "int32", "complex64", "complex128":
            yield op("Cast", z, DstT=dtype)
            yield op("Cast", z.real.astype(dtype), DstT=both)


def shaping():
    z, w = numbers((2, 3, 4)), numbers((2, 3, 4), seed=1)
    for kind in "Identity", "Shape", "Size", "Rank", "ZerosLike", "OnesLike":
        yield op(kind, z)
    yield op("Reshape", z, [-1, 2])
    yield op("Transpose", z, [2, 0, 1])
    yield op("Squeeze", numbers((1, 3, 1)))
    yield op("Squeeze", numbers((1, 3, 1)), axis=[-1])
    for axis in 0, -1:
        yield op("ExpandDims", z, axis)
        yield op("ConcatV2", [z, w], axis)
        yield op("Pack", [z, w], axis=axis)
        yield op("Unpack", z, num=z.shape[axis], axis=axis)
        yield op("Split", axis, z, num_split=2)
        yield op("SplitV", z, [1, -1], axis, num_split=2)
        yield op("GatherV2", z, [1, 0, 1], axis)
        yield op("ReverseV2", z, [axis])
        yield op("Sum", z, axis)
    yield op("Slice", z, [0, 1, 1], [-1, 2, 2])
    yield op("StridedSlice", z, [0, 3], [0, 0], [1, -2], ellipsis_mask=1)
    yield op(
        "StridedSlice",
        z,
        [0, 1, 0],
        [0, 2, 0],
        [1, 1, 1],
        ellipsis_mask=1,
        shrink_axis_mask=2,
        new_axis_mask=4,
    )
    yield op("StridedSlice", z, [1], [2], [1], shrink_axis_mask=1)
    yield op("Pad", z, [[0, 0], [1, 0], [0, 2]])
    yield op("Tile", z, [1, 2, 2])
    yield op("BroadcastTo", numbers((3, 1)), [2, 3, 4])
    yield op("Fill", [2, 3], numbers(()))
    yield op("SelectV2", data((4,), "bool"), z, w)


def transforms():
    shapes = {
        "": [(1,), (8,), (2, 3, 12), (2, 17), (0, 4), (400,)],
        "2D": [(4, 8), (2, 5, 6), (3, 7)],
        "3D": [(2, 4, 4), (2, 3, 5, 6)],
    }
    for rank, suffix in enumerate(shapes, 1):
        for shape in shapes[suffix]:
            for real in list(COMPLEX)[: 1 + (len(shape) == 3)]:
                x, z, sizes = (
                    uniform(shape, real),
                    numbers(shape, real, maker=uniform),
                    np.array(shape[-rank:]),
                )
                # An output is about sqrt(n) times an input, and carries a few roundings.
                forward, back = {"ulps": 8, "atol": 24 * np.sqrt(sizes.prod())}, {"ulps": 8, "atol": 24}
                yield op(f"FFT{suffix}", z, **forward)
                yield op(f"IFFT{suffix}", z, **back)
                for length in sizes, np.maximum(sizes - 1, 1):
                    yield op(f"RFFT{suffix}", x, arg(length), Tcomplex=COMPLEX[real], **forward)
                # The imaginary parts of the first and the middle bin are ignored, as are spare bins.
                for last in {max(2 * sizes[-1] - 2, 1), 2 * sizes[-1] - 1, sizes[-1]}:
                    yield op(f"IRFFT{suffix}", z, arg([*sizes[:-1], last]), Treal=real, **back)


def signal(name, *inputs, forms=RANKED, ulps=8, atol=0, **options):
    fn = partial(getattr(tf.signal, name), **options)
    return Case(f"{name} {options}", fn, *inputs, forms=forms, ulps=ulps, atol=atol)


def framing():
    x = data((2, 23))
    for length, step in (6, 2), (5, 3), (3, 4), (30, 7):
        for pad in BOTH:
            yield signal("frame", x, frame_length=length, frame_step=step, pad_end=pad, pad_value=2, ulps=0)
    yield signal("frame", data((9, 2)), frame_length=4, frame_step=2, axis=0, ulps=0)
    for step in 2, 5, 6:
        yield signal("overlap_and_add", data((2, 4, 6)), frame_step=step, ulps=0)


def spectra():
    x = uniform((2, 50), low=-1, high=1)
    for options in {}, {"fft_length": 12, "window_fn": None}, {"pad_end": True}:
        yield signal("stft", x, frame_length=12, frame_step=5, atol=32, **options)
    for options in {}, {"window_fn": tf.signal.hamming_window}:
        yield signal("inverse_stft", numbers((2, 4, 9)), frame_length=12, frame_step=4, atol=16, **options)
    for options in [{"type": 1}, {"n": 12}, *grid(type=[2, 3, 4], norm=[None, "ortho"])]:
        yield signal("dct", x[:, :9], forms=SIZED, atol=64, **options)
    for options in grid(type=[2, 3], norm=["ortho"]):
        yield signal("idct", x[:, :8], forms=SIZED, atol=32, **options)
    yield signal("mfccs_from_log_mel_spectrograms", x[:, :10], forms=SIZED, atol=32)
    # A weight is a difference of mels near 2000, over a band about 200 wide.
    yield signal("linear_to_mel_weight_matrix", num_mel_bins=8, num_spectrogram_bins=33, atol=64)


def audio():
    x = uniform((100, 2), low=-1, high=1)
    for attrs in grid(window_size=[16, 25], stride=[7, 30], magnitude_squared=BOTH):
        yield op("AudioSpectrogram", x, ulps=16, atol=64, **attrs)
    yield op("AudioSpectrogram", x[:10], window_size=16, stride=4)
    power = uniform((2, 3, 129), low=0, high=9)
    narrow = {"lower_frequency_limit": 300.0, "upper_frequency_limit": 3000.0}
    few = {"filterbank_channel_count": 10, "dct_coefficient_count": 10}
    for rate, attrs in (16000, {}), (8000, {}), (22050, narrow | few), (8000, few):
        yield op("Mfcc", power, rate, ulps=8, atol=64, **attrs)
    yield op("Mfcc", power * 0, 16000, ulps=8, atol=512)  # sums of logarithms of the floor, -27.6 each


@each(arithmetic, shaping, transforms, framing, spectra, audio)
def test_ops(group):
    check(group())


def test_invalid_operands():
    check_invalid(
        [
            op("FFT2D", numbers((4,))),
            op("RFFT", data((4,)), [4, 4]),
            op("RFFT", data((4,)), [8]),
            op("IRFFT", numbers((3,)), [8]),
            op("Complex", data((2,)), data((3,))),
            op("AudioSpectrogram", data((40,)), window_size=8, stride=4),
            op("Mfcc", data((3, 9)), 16000),
        ]
    )
