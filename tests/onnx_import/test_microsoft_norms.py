"""The layer normalisations that onnxruntime's tools write."""

import pytest
from microsoft_oracle import Vendor, check_lacking, check_refused
from onnx_oracle import FED, Case, array, assert_same, check, each, load, run_hilt, run_onnxruntime, uniform

import hilt

HALVES = ["float32", "float16"]
SKIPS = ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"]
ALL = ("y", "mean", "inverse", "sum")


def floats(*shapes, dtype="float32"):
    return [shape and uniform(shape, dtype, -1, 1, seed) for seed, shape in enumerate(shapes)]


class Simplified(Case):
    """It is in the standard domain, whose schemas lack it."""

    def __init__(self, *operands, **options):
        super().__init__("SimplifiedLayerNormalization", *operands, oracle=run_onnxruntime, ulps=8, **options)

    def opsets(self):
        return [14, 21]


def simplified():
    for dtype in [*HALVES, "float64"]:
        yield Simplified(*floats((2, 3, 20), (20,), dtype=dtype))
    yield Simplified(*floats((2, 3, 20), (20,)), outputs=("y", "inverse"), epsilon=0.5, stash_type=1)
    yield Simplified(*floats((2, 3, 20), (3, 20)), outputs=("y", "inverse"), axis=1)
    yield Simplified(uniform((4, 8), "float16", 200, 400), uniform((8,), "float16"), axis=-1)


def skips():
    for op in SKIPS:
        vectors = [(20,)] * (2 if "Simplified" in op else 3)
        for dtype in HALVES:
            yield Vendor(op, *floats((2, 3, 20), (2, 3, 20), *vectors, dtype=dtype), outputs=ALL, ulps=8)
        yield Vendor(op, *floats((2, 3, 20), (2, 3, 20), (20,)), outputs=("y", "", "", "sum"), ulps=8)
        yield Vendor(op, *floats((5, 20), (5, 20), *vectors), epsilon=0.25, ulps=8)
        for skip in [(1, 3, 20), (3, 20)]:
            yield Vendor(op, *floats((2, 3, 20), skip, (20,)), outputs=ALL, ulps=8)
    yield Vendor(SKIPS[0], *floats((1, 3, 20), (1, 3, 20), (20,), None, (20,)), ulps=8)
    yield Vendor(SKIPS[0], *floats((1, 3, 20), (1, 3, 20), (20,), (20,)), ulps=8)


IDS, SEGMENTS = array([[3, 0, 6], [1, 1, 5]], "int32"), array([[0, 0, 1], [1, 0, 1]], "int32")
MASK = array([[1, 1, 0], [1, 0, 0]], "int32")


def embedding(ids=IDS, segments=SEGMENTS, mask=MASK, positions=None, dtype="float32", **options):
    tables = floats((7, 12), (5, 12), None if segments is None else (2, 12), (12,), (12,), dtype=dtype)
    options = {"outputs": ("y", "lengths", "sum"), "ulps": 8} | options
    return Vendor("EmbedLayerNormalization", ids, segments, *tables, mask, positions, **options)


def embeddings():
    yield from (embedding(dtype=dtype) for dtype in HALVES)
    yield embedding(segments=None, mask=None, epsilon=0.1)
    yield embedding(mask=array([[1, 0, 1], [2, 1, 0]], "int32"), mask_index_type=1)
    yield embedding(positions=array([[4, 2, 0]], "int32"), outputs=("y",), mask_index_type=0)
    yield embedding(positions=array([[4, 2, 0], [1, 1, 3]], "int32"))


@each([*simplified(), *skips(), *embeddings()])
def test_normalisations(case):
    check(case)


@pytest.mark.parametrize("op", SKIPS)
def test_a_skip_is_a_sum_and_one_kernel(op):
    case = Vendor(op, *floats((2, 3, 20), (2, 3, 20), (20,), (20,)), outputs=("y", "", "", "sum"))
    proto, feeds = case.build(18, FED)
    plan = hilt.debug.explain(hilt.Session(load(proto)), ["y", "sum"], feeds)
    assert [kernel.name.split()[0] for kernel in plan.kernels] == ["add", "normalize"]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Vendor(SKIPS[0], *floats((1, 3, 4), (2, 3, 4), (4,))), "skip must broadcast"),
        (Vendor(SKIPS[0], *floats((1, 3, 4), (1, 3, 4), (1,))), "hidden size"),
        (Vendor(SKIPS[1], *floats((1, 3, 4), (1, 3, 4), (4,), (3, 4))), "hidden size"),
        (embedding(ids=IDS + 1), "out of range"),
        (embedding(ids=IDS - 1), "out of range"),
        (embedding(segments=SEGMENTS[:1]), "shape of input_ids"),
        (embedding(positions=IDS[:, :1]), "position_ids"),
        (
            Vendor("EmbedLayerNormalization", IDS, SEGMENTS, *floats((7, 4), (5, 4), None, (4,), (4,))),
            "together",
        ),
        (Vendor("EmbedLayerNormalization", IDS, None, *floats((7, 4), (5, 4))), "input 5 is missing"),
    ],
    ids=str,
)
def test_invalid_operands(case, cause):
    check_refused(case, cause)


def test_an_unknown_kind_of_mask_index():
    check_lacking(embedding(mask_index_type=2), "mask_index_type")


def test_a_file_need_not_import_the_domain():
    proto, feeds = Vendor(SKIPS[0], *floats((1, 3, 4), (1, 3, 4), (4,))).build(18, FED)
    del proto.opset_import[1:]
    assert_same(run_hilt(proto, feeds)[0], run_onnxruntime(proto, feeds)[0], ulps=8)
