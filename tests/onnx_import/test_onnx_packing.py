"""`Pack`, `Unpack` and `DequantizePacked`, against onnx's evaluator."""

import numpy as np
import pytest
from onnx_oracle import FED, Case, arg, array, each, load, onnx_type, run_hilt, run_reference
from small_types import BLOCKS, WITH_CODEBOOKS, assert_identical

from hilt.errors import InvalidArgumentError

OPSET = 29
GROUPS = [(3, 5), (5, 3), (7, 1), (10, 9), (2, 32), (256, 4), (3, 39), (2, 62), (256, 7)]
SPELLINGS = [{"bits": bits} for bits in range(1, 9)] + [{"radix": r, "group_size": g} for r, g in GROUPS]


def codes(shape, radix=256):
    return np.random.default_rng(0).integers(radix, size=shape).astype("uint8")


def check(case):
    (expected,) = run_reference(*case.build(OPSET, FED))
    for mode in case.modes():
        assert_identical(run_hilt(*case.build(OPSET, mode))[0], expected)
    return expected


@pytest.mark.parametrize("word", ["uint8", "uint32"])
@pytest.mark.parametrize("spelling", SPELLINGS, ids=str)
def test_packing_and_unpacking(spelling, word):
    radix = spelling.get("radix") or 2 ** spelling["bits"]
    for shape, axis in ((2, 67, 3), 1), ((64,), -1), ((2, 0), 1), ((5, 0), 0):
        x = codes(shape, radix)
        x.reshape(-1)[:62] = radix - 1
        words = check(Case("Pack", x, axis=axis, output_type=onnx_type(word), **spelling))
        assert_identical(check(Case("Unpack", words, arg(shape[axis]), axis=axis, **spelling)), x)


def test_padding_is_not_read():
    check(Case("Unpack", array([255], "uint8"), arg(2), bits=3))
    check(Case("Unpack", array([0xFFFFFF66], "uint32"), arg(2), radix=3, group_size=5))


@pytest.mark.parametrize("name", [name for name in BLOCKS if name not in WITH_CODEBOOKS])
def test_blocks(name):
    elements, size = BLOCKS[name]
    # Each byte of a block takes every value.
    x = (
        np.random.default_rng(0)
        .permuted(np.arange(256, dtype="uint8")[:, None].repeat(size, 1), axis=0)
        .ravel()
    )
    attributes = {"format": f"gguf:{name}"}
    check(Case("DequantizePacked", x, shape=[128, 2 * elements], **attributes))
    check(Case("DequantizePacked", x[:0], shape=[0, elements], **attributes))
    half = onnx_type("bfloat16")
    check(Case("DequantizePacked", x[:size], shape=[elements], output_dtype=half, **attributes))


def test_the_formats_with_codebooks_are_refused():
    assert len(WITH_CODEBOOKS) == 7
    for name in WITH_CODEBOOKS:
        case = Case("DequantizePacked", codes(BLOCKS[name][1]), format=f"gguf:{name}", shape=[256])
        assert name in load(case.build(OPSET, FED)[0]).unsupported_ops()[0]


def invalid():
    x = codes(6, 3)
    for spelling in {}, {"bits": 0}, {"bits": 9}, {"radix": 3}, {"bits": 2, "radix": 4, "group_size": 1}:
        yield Case("Pack", x, **spelling)
    for radix, size in (1, 1), (257, 1), (3, 0), (3, 40), (2, 63), (2, 2**32 + 1):
        yield Case("Pack", x, radix=radix, group_size=size)
    yield Case("Pack", x, bits=1)
    yield Case("Pack", x, bits=2, axis=1)
    yield Case("Pack", x, bits=2, output_type=onnx_type("uint16"))
    yield Case("Pack", x.astype("int8"), bits=2)
    yield Case("Pack", array(1, "uint8"), bits=2)
    for count in -1, 0, 10, 13, 2**62 + 12, 2**63 - 1, [12]:
        yield Case("Unpack", x, arg(count), bits=4)
    yield Case("Unpack", x.astype("int32"), arg(48), bits=4)
    yield Case("Unpack", array([243], "uint8"), arg(5), radix=3, group_size=5)
    for shape in [32], [96], [4, 16], [-2, -32], [], [2**40, 2**40]:
        yield Case("DequantizePacked", codes(36), format="gguf:q4_0", shape=shape)
    yield Case("DequantizePacked", codes((2, 18)), format="gguf:q4_0", shape=[64])
    yield Case("DequantizePacked", codes(18), format="gguf:q4_0", shape=[32], output_dtype=onnx_type("int8"))


@each(invalid())
def test_what_does_not_fit(case):
    for mode in case.modes():
        with pytest.raises(InvalidArgumentError):
            run_hilt(*case.build(OPSET, mode))
