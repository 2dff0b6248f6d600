"""Images and sounds, which must decode to TensorFlow's very values."""

import io
import random
import struct
import zlib
from contextlib import suppress
from functools import cache
from itertools import product

import media_files as files
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from samples import assert_same
from tf_graphs import (
    BOTH,
    CONFIG,
    Case,
    apply,
    check,
    check_invalid,
    each,
    grid,
    new_graph,
    op,
    run_tensorflow,
    v1,
)

import hilt

JPEGS, PNGS, GIFS, BMPS = files.jpegs(), files.pngs(), files.gifs(), files.bmps()
JPEG, PNG, GIF, BMP, WAV = JPEGS["4:2:0"], PNGS["filtered"], GIFS["animated"], BMPS["RGB"], files.wav()


def string(file):
    return np.array(file, object)


def graph_of(kind, *operands, **attrs):
    with new_graph() as graph:
        outputs = apply(kind, v1.placeholder(tf.string, [], "file"), *operands, **attrs)
    return graph, [tensor.name for tensor in tf.nest.flatten(outputs)]


@cache
def decoder(kind, *operands, **attrs):
    """A function from a file to the outputs of the op in Hilt."""
    graph, names = graph_of(kind, *operands, **attrs)
    sess = hilt.Session(hilt.load(graph.as_graph_def().SerializeToString()))
    return lambda file: sess.run(names, {"file:0": file})


def check_files(named, kind, *operands, **attrs):
    """Hilt gives what TensorFlow gives, and refuses what that refuses."""
    graph, names = graph_of(kind, *operands, **attrs)
    decode, decoded = decoder(kind, *operands, **attrs), 0
    with v1.Session(graph=graph, config=CONFIG) as sess:
        for name, file in named.items():
            try:
                try:
                    expected = sess.run(names, {"file:0": file})
                except tf.errors.InvalidArgumentError:
                    with pytest.raises(hilt.errors.InvalidArgumentError):
                        decode(file)
                    continue
                for value, wanted in zip(decode(file), expected, strict=True):
                    assert_same(np.asarray(value), np.asarray(wanted))
                decoded += 1
            except BaseException as error:
                error.add_note(f"{kind}{operands} with {attrs}, of the file {name!r}")
                raise
    assert decoded


def test_jpegs():
    methods = ["", "INTEGER_ACCURATE"]
    for attrs in grid(channels=[0, 1], ratio=[1, 2, 4, 8], fancy_upscaling=BOTH, dct_method=methods):
        check_files(JPEGS, "DecodeJpeg", **attrs)
    check_files(JPEGS, "DecodeJpeg", channels=3, dct_method="INTEGER_FAST", try_recover_truncated=True)
    check_files(JPEGS, "ExtractJpegShape", output_type=tf.int64)


def test_jpegs_of_all_sizes_and_of_the_highest_contrast():
    named = {}
    for size in grid(height=[1, 2, 8, 15, 16, 17, 32, 34], width=[2, 4, 5, 16, 17, 66]):
        for subsampling in range(3):
            named[f"{size}, {subsampling}"] = files.saved(
                files.picture(**size), "JPEG", subsampling=subsampling
            )
    for quality in 5, 90, 100:
        named[f"quality {quality}"] = files.saved(files.picture("1").convert("L"), "JPEG", quality=quality)
    check_files(named, "DecodeJpeg", channels=3)


def test_any_sampling_factors_give_tensorflows_pixels_or_are_refused():
    usual, refused = [0x11, 0x12, 0x21, 0x22], 0
    for attrs in {}, {"ratio": 2}, {"ratio": 8}, {"fancy_upscaling": False}:
        named = {}
        for factors in [
            *product([*usual, 0x41, 0x42, 0x13], usual, usual),
            *product(usual, repeat=4),
            (0x22,),
        ]:
            file = files.sampled(*factors)
            try:
                decoder("DecodeJpeg", **attrs)(file)
            except hilt.errors.UnimplementedError:
                refused += 1
                continue
            # The standard's limit on the blocks of a unit.
            if sum((factor >> 4) * (factor & 15) for factor in factors) <= 10:
                named[bytes(factors).hex()] = file
        assert {"221111", "411111", "11111111"} <= set(named)
        check_files(named, "DecodeJpeg", **attrs)
    assert refused


def test_subsampled_cmyk():
    named = {f"{last:x}": files.sampled(0x22, 0x11, 0x11, last) for last in (0x11, 0x22)}
    inks = files.saved(files.picture("CMYK"), "JPEG", subsampling=2, progressive=True)
    named["YCCK"] = files.as_ycck(inks)
    for size in grid(height=[1, 16, 17, 34], width=[2, 5, 16, 35]):
        named[str(size)] = files.saved(files.picture("CMYK", **size), "JPEG", subsampling=2)
        for factors in (0x22, 0x11, 0x11, 0x22), (0x21, 0x11, 0x11, 0x21):
            named[f"{factors}, {size}"] = files.with_frame(files.sampled(*factors), **size)
    for fancy in BOTH:
        check_files(named, "DecodeJpeg", fancy_upscaling=fancy)


def test_windows_of_jpegs():
    for window in (0, 0, 9, 9), (5, 17, 20, 13), (16, 16, 16, 16), (17, 33, 3, 1):
        for attrs in {}, {"channels": 1}, {"fancy_upscaling": False}:
            check_files(JPEGS, "DecodeAndCropJpeg", window, **attrs)
    check_files(JPEGS, "DecodeAndCropJpeg", (3, 9, 10, 8), ratio=2)


def test_narrow_windows_of_subsampled_jpegs():
    named = {name: JPEGS[name] for name in ("4:2:0", "4:2:2", "4:4:0", "4:1:1", "progressive", "narrow")}
    named |= {f"{width} wide": files.saved(files.picture(width=width), "JPEG") for width in (4, 5, 19, 20)}
    named["CMYK"] = files.saved(files.picture("CMYK"), "JPEG", subsampling=2)
    named["mixed CMYK"] = files.sampled(0x41, 0x21, 0x11, 0x11)
    for ratio in 1, 2, 4, 8:
        with new_graph() as graph:
            file, window = v1.placeholder(tf.string, [], "file"), v1.placeholder(tf.int32, [4], "window")
            pixels = tf.io.decode_and_crop_jpeg(file, window, 3, ratio=ratio).name
        sess = hilt.Session(hilt.load(graph.as_graph_def().SerializeToString()))
        with v1.Session(graph=graph, config=CONFIG) as reference:
            for name, file in named.items():
                height, width = (-(-size // ratio) for size in decoder("ExtractJpegShape")(file)[0][:2])
                for left, size in product(range(min(width, 20)), range(1, 7)):
                    if left + size > width or ("CMYK" in name and ratio > 1):
                        continue
                    top = left % height
                    feeds = {"file:0": file, "window:0": np.int32([top, left, height - top, size])}
                    is_same = np.array_equal(sess.run(pixels, feeds), reference.run(pixels, feeds))
                    assert is_same, (name, ratio, feeds["window:0"])


def test_a_truncated_jpeg_is_recovered_only_if_asked():
    [whole], [recovered] = (
        decoder("DecodeJpeg")(JPEG),
        decoder("DecodeJpeg", try_recover_truncated=True)(JPEG[:-250]),
    )
    assert_same(recovered[:15], whole[:15])
    assert (recovered[-1, -1] == 128).all()
    with pytest.raises(hilt.errors.InvalidArgumentError, match="end of data"):
        decoder("DecodeJpeg")(JPEG[:-250])


def test_pngs():
    for attrs in grid(channels=[0, 1, 3, 4], dtype=[tf.uint8, tf.uint16]):
        check_files(PNGS, "DecodePng", **attrs)


def test_ops_take_the_formats_that_they_take_in_tensorflow():
    named = {
        **GIFS,
        **BMPS,
        "JPEG": JPEG,
        "PNG": PNG,
        "deep PNG": PNGS["type 2 of 16 bits"],
        "WAV": WAV,
        "none": b"",
    }
    for kind in "DecodeJpeg", "DecodePng", "DecodeGif", "DecodeBmp":
        check_files(named, kind)
    check_files(named, "DecodeAndCropJpeg", (0, 0, 1, 1))
    for attrs in grid(channels=[0, 1, 3, 4], expand_animations=BOTH):
        check_files(named, "DecodeImage", **attrs)
    del named["top down"]  # TensorFlow crashes.
    for dtype in tf.uint16, tf.float32:
        check_files(named, "DecodeImage", dtype=dtype)


def test_wavs():
    junk, notes = files.riff_chunk(b"JUNK", bytes(28)), files.riff_chunk(b"LIST", b"INFOISFT\2\0\0\0x\0")
    named = {
        "mono": files.wav(1),
        "three channels": files.wav(3, extension=bytes(2)),
        "empty": files.wav(2, 0),
        "extra chunks": files.wav(before=junk, between=notes, after=notes),
        "truncated": WAV[:-1],
        "24 bits": files.wav(bits=24),
        "floats": files.wav(tag=3, bits=32),
        "no channels": files.wav(0),
        "no data": WAV.replace(b"data", b"atad"),
        "image": GIF,
    }
    for attrs in grid(desired_channels=[-1, 1, 4], desired_samples=[-1, 0, 20, 70]):
        check_files(named, "DecodeWav", **attrs)


def test_valid_wavs_that_tensorflow_refuses_are_read():
    extension = struct.pack("<HHI", 22, 16, 3) + bytes.fromhex("0100000000001000800000aa00389b71")
    odd = files.riff_chunk(b"note", b"odd")
    for file in files.wav(before=odd, between=odd, after=odd), files.wav(tag=0xFFFE, extension=extension):
        assert_same(decoder("DecodeWav")(file)[0], decoder("DecodeWav")(WAV)[0])


def ops():
    yield op("DecodeJpeg", string(JPEG), channels=3)
    yield op("DecodeAndCropJpeg", string(JPEG), [1, 2, 3, 4])
    yield op("ExtractJpegShape", string(JPEG))
    yield op("DecodePng", string(PNG))
    yield op("DecodeGif", string(GIF))
    yield op("DecodeBmp", string(BMP))
    yield op("DecodeWav", string(WAV), desired_channels=1)


def pipelines():
    def resized(file, **options):
        image = tf.io.decode_image(file, channels=3, **options)
        image.set_shape([None, None, 3])
        return tf.image.resize(image, [8, 8], "nearest")

    def batch(contents):
        return tf.map_fn(resized, contents, fn_output_signature=tf.uint8)

    yield Case("first frame", lambda file: resized(file, expand_animations=False), string(GIF))
    yield Case("frames", lambda file: tf.reduce_max(tf.io.decode_image(file), -1), string(GIF))
    yield Case("any format", resized, string(PNG))
    yield Case("batch", batch, string([JPEG, PNG, BMP]), forms=["known shape", "unknown sizes", "function"])


@each(ops, pipelines)
def test_decoders_in_graphs(group):
    check(group())


def test_bad_operands_are_refused():
    windows = [[0, 0, 38, 1], [0, 51, 1, 1], [0, 0, 0, 1], [-1, 0, 2, 2], [0, 0, 1], [[0, 0, 1, 1]]]
    check_invalid(
        [op("DecodeAndCropJpeg", string(JPEG), window) for window in windows]
        + [op("DecodeJpeg", string([JPEG])), op("DecodeJpeg", string(JPEG), channels=4)]
        + [op("DecodeImage", string(file[:-30])) for file in (JPEG, PNG, BMP)]
        + [op("ExtractJpegShape", string(PNG))]
    )


def gif_of(frames, height, width):
    frame = b"," + struct.pack("<HHHHB", 0, 0, height, width, 0) + b"\2\2\x44\1\0"
    return b"GIF89a\1\0\1\0\x80\0\0" + bytes(6) + frame * frames + b";"


def with_scans(count):
    file = JPEGS["progressive"]
    return file[:-2] + file[file.rindex(b"\xff\xda") : -2] * count + file[-2:]


def enlarged(file, side, padding=0):
    """A progressive JPEG that declares this size, and has so many bytes more in its first scan."""
    frame, scan = file.index(b"\xff\xc2") + 5, file.index(b"\xff\xda") + 14
    return (
        file[:frame] + struct.pack(">HH", side, side) + file[frame + 4 : scan] + bytes(padding) + file[scan:]
    )


COMMENTS = (b"\xff\xfe\xff\xff" + bytes(65533)) * 8
OVERSIZED = {
    "JPEG of comments": (JPEG[:2] + COMMENTS + enlarged(JPEGS["progressive"], 10_000)[2:], "truncated"),
    "JPEG with a trailer": (files.with_frame(JPEG, 10_000, 10_000) + COMMENTS, "truncated"),
    "short scans": (enlarged(with_scans(80), 10_000, 300_000), "90 scans have too few bytes"),
    "JPEG": (files.with_frame(JPEG, 60_000, 60_000), "limit of 134217728"),
    "short JPEG": (files.with_frame(JPEG, 10_000, 10_000), "truncated"),
    "scans": (with_scans(100), "limit 100"),
    "PNG": (files.png_file(20_000, 20_000, 8, files.RGB, b""), "limit of 134217728"),
    "wide PNG": (files.png_file(1, 2**21, 8, files.RGB, b""), "limit of 1048576"),
    "short PNG": (files.png_file(10_000, 10_000, 16, files.RGBA, b""), "truncated"),
    "GIF": (gif_of(1, 60_000, 60_000), "limit of 134217728"),
    "short GIF": (gif_of(1, 10_000, 10_000), "truncated"),
    "frames": (gif_of(70_000, 1, 1), "limit of 65536 frames"),
    "BMP": (BMP[:18] + struct.pack("<ii", 2**20, -(2**20)) + BMP[26:], "limit of 134217728"),
    "short BMP": (BMP[:18] + struct.pack("<ii", 10_000, 10_000) + BMP[26:], "truncated"),
}


@pytest.mark.parametrize("length", [4, 5, 13, 767])
def test_a_palette_with_part_of_a_colour_is_refused(length):
    file = files.png_file(1, 1, 8, files.PALETTE, b"\0\0", extra=files.png_chunk(b"PLTE", bytes(length)))
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.io.decode_png(file)
    with pytest.raises(hilt.errors.InvalidArgumentError, match=f"palette of {length} bytes"):
        decoder("DecodeImage")(file)


@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_image_is_refused_from_its_header(name):
    file, message = OVERSIZED[name]
    with pytest.raises(hilt.errors.InvalidArgumentError, match=message):
        decoder("DecodeImage")(file)


def test_recovery_does_not_make_up_a_huge_jpeg():
    with pytest.raises(hilt.errors.InvalidArgumentError, match="truncated"):
        decoder("DecodeJpeg", try_recover_truncated=True)(enlarged(JPEGS["progressive"], 10_000))


def test_the_shortest_jpegs_of_their_size_are_read():
    named = {}
    for mode, options in product(["L", "RGB"], grid(progressive=BOTH, subsampling=[0, 2])):
        flat = files.picture(mode, 1, 1).resize((512, 512))
        named[f"{mode}, {options}"] = files.saved(flat, "JPEG", optimize=True, **options)
    check_files(named, "DecodeJpeg")


def test_an_oversized_sound_is_refused():
    with pytest.raises(hilt.errors.InvalidArgumentError, match="limit of 536870912"):
        decoder("DecodeWav", desired_samples=2**29)(WAV)


def test_a_format_that_hilt_lacks_is_named():
    with pytest.raises(hilt.errors.UnimplementedError, match="WebP"):
        decoder("DecodeImage")(b"RIFF\0\0\0\0WEBPVP8 ")
    for file in (
        JPEG.replace(b"\xff\xc0", b"\xff\xc9"),
        JPEGS["progressive"].replace(b"\xff\xc2", b"\xff\xca"),
    ):
        with pytest.raises(hilt.errors.UnimplementedError, match="arithmetic coding"):
            decoder("DecodeImage")(file)


def with_checksums(png):
    """So that damage reaches the decoder."""
    at = 8
    while (end := at + 8 + int.from_bytes(png[at : at + 4])) + 4 <= len(png):
        png[end : end + 4] = zlib.crc32(png[at + 4 : end]).to_bytes(4)
        at = end + 4


def damaged(file, rng):
    file = bytearray(file)
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(rng.choice([min(len(file), 200), len(file)]))
        file[at] = rng.choice([0, 1, 2, 0x11, 0x22, 255, rng.randrange(256)])
    if file.startswith(b"\x89PNG"):
        with_checksums(file)
    return bytes(file[: rng.choice([None, None, rng.randrange(len(file))])])


DAMAGED = {
    "JPEG": (JPEGS, "DecodeJpeg", (), {}),
    "small JPEG": (JPEGS, "DecodeJpeg", (), {"ratio": 4, "channels": 1}),
    "window": (JPEGS, "DecodeAndCropJpeg", ((9, 18, 9, 9),), {"try_recover_truncated": True}),
    "PNG": (PNGS, "DecodePng", (), {"channels": 1}),
    "others": (GIFS | BMPS, "DecodeImage", (), {}),
    "WAV": ({"": files.wav(2, 4)}, "DecodeWav", (), {"desired_channels": 3}),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damaged_files_give_results_or_typed_errors(name):
    named, kind, operands, attrs = DAMAGED[name]
    decode, rng, decoded = decoder(kind, *operands, **attrs), random.Random(0), 0
    for _ in range(1000):
        with suppress(hilt.errors.InvalidArgumentError, hilt.errors.UnimplementedError):
            decode(damaged(rng.choice(list(named.values())), rng))
            decoded += 1
    assert 20 < decoded < 980


@pytest.mark.parametrize("threads", [1, 2])
def test_a_jpeg_that_is_large_enough_for_two_threads(threads):
    with tf.Graph().as_default() as source:
        file = tf.compat.v1.placeholder("string", [], "x")
        names = [tf.io.decode_jpeg(file, channels).name for channels in (1, 3)]
    with hilt.Session(hilt.load(source.as_graph_def().SerializeToString()), threads=threads) as sess:
        for height, subsampling in (256, 0), (257, 1), (255, 2), (256, 2), (257, 2):
            pixels, target = (
                np.random.default_rng(0).integers(256, size=(height, 201, 3), dtype="B"),
                io.BytesIO(),
            )
            Image.fromarray(pixels).save(target, "JPEG", subsampling=subsampling, restart_marker_blocks=7)
            feeds = {"x:0": target.getvalue()}
            for found, expected in zip(
                sess.run(names, feeds), run_tensorflow(source, names, feeds), strict=True
            ):
                np.testing.assert_array_equal(found, expected)
            with pytest.raises(hilt.errors.InvalidArgumentError):
                sess.run(names, {"x:0": target.getvalue()[:-5000] + b"\xff\xd9"})
