"""Scalers, encoders and maps, against onnxruntime."""

import itertools

import numpy as np
import pytest
from ml_oracle import NUMBERS, assert_matches, build, check, check_refused, labels, ml_model, strings
from onnx import helper
from onnx.numpy_helper import from_array
from onnx_oracle import (
    INF,
    NAN,
    array,
    assert_same,
    data,
    load,
    onnx_type,
    run_hilt,
    run_onnxruntime,
    uniform,
)

from hilt import onnx_backend
from hilt.errors import InvalidArgumentError

X = data([2, 3])


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("shape", [[3], [5, 3], [0, 3], [2, 3, 3]], ids=str)
def test_scaler(dtype, shape):
    x = uniform(shape, dtype, -50, 50)
    check("Scaler", x, offset=[0.1, -2.0, 3.3], scale=[0.7, 1.0, -3.0])
    check("Scaler", x, offset=[0.1], scale=[0.7])


def test_doubles_are_scaled_before_they_are_rounded():
    check("Scaler", array([[1e9 + 1]], "float64"), offset=[1e9], scale=[2.0])


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
@pytest.mark.parametrize("dtype", NUMBERS)
def test_normalizer(norm, dtype):
    check("Normalizer", array([[-3, 1], [-2, -1], [0, 0], [-2, 0], [3, 4]], dtype), norm=norm, ulps=2)
    check("Normalizer", data([7], dtype), norm=norm, ulps=2)
    check("Normalizer", array([[NAN, 2], [2, NAN], [INF, 1]]), norm=norm)


def test_binarizer():
    check("Binarizer", array([[-1, 0, 1e-30, INF]]))
    check("Binarizer", data([4, 5]), threshold=0.5)
    for dtype in NUMBERS[1:]:
        x = data([4, 5], dtype)
        assert_same(run_hilt(*build("Binarizer", x, threshold=-0.5))[0], (x > -0.5).astype(dtype))


@pytest.mark.parametrize("count", [1, 3])
def test_imputer(count):
    x, values = array([[NAN, 1, 0], [-0.0, NAN, 1]]), [7, 8, 9][:count]
    for replaced in (NAN, 1.0, 0.0):
        check("Imputer", x, imputed_value_floats=list(map(float, values)), replaced_value_float=replaced)
    large = array([[2**60, 2**60 + 1, 0]], "int64")
    check("Imputer", large, imputed_value_int64s=values, replaced_value_int64=2**60 + 1)


@pytest.mark.parametrize("dtype", [*NUMBERS, object])
def test_array_feature_extractor(dtype):
    for shape, indices in itertools.product([[4], [3, 4], [2, 3, 4]], [2, [3, 0, 3], [[1], [2]]]):
        x = data(shape, "int64").astype(str).astype(object) if dtype is object else data(shape, dtype)
        check("ArrayFeatureExtractor", x, array(indices, "int64"))


@pytest.mark.parametrize("dtype", NUMBERS)
def test_feature_vectorizer(dtype):
    inputs = [data(shape, dtype) for shape in ([3, 2], [3, 5], [3, 1], [3, 2, 2])]
    check("FeatureVectorizer", *inputs, inputdimensions=[2, 3, 4, 4])
    check("FeatureVectorizer", data([2], dtype), data([3], dtype), inputdimensions=[2, 3])


# Some keys, of which one repeats, and then what is none.
COLUMNS = {
    "int64s": array([5, -1, 2**60, 5, 2**60 + 1], "int64"),
    "floats": array([1.5, NAN, 0.0, 1.5, 2.5]),
    "strings": strings(["a", "", "é", "a", "b"]),
}
DEFAULTS = {
    "int64s": {"default_int64": 42},
    "floats": {"default_float": 0.25},
    "strings": {"default_string": "?"},
}


@pytest.mark.parametrize(("keys", "values"), list(itertools.product(COLUMNS, repeat=2)))
@pytest.mark.parametrize("opset", [2, 4])
def test_label_encoder(keys, values, opset):
    attributes = {
        f"keys_{keys}": COLUMNS[keys][:4].tolist(),
        f"values_{values}": COLUMNS[values][1:].tolist(),
    }
    check("LabelEncoder", COLUMNS[keys], opset=opset, **attributes)
    check("LabelEncoder", np.stack([COLUMNS[keys]] * 2), opset=opset, **attributes, **DEFAULTS[values])


def test_label_encoder_with_tensors():
    keys, values = from_array(array([0.0, 0.1, NAN], "float64")), from_array(strings(["x", "y", "z"]))
    x = array([-0.0, 0.1, np.float32(0.1), -NAN], "float64")
    check(
        "LabelEncoder",
        x,
        opset=4,
        keys_tensor=keys,
        values_tensor=values,
        default_tensor=from_array(strings(["?"])),
    )
    for dtype in ("int16", "float64"):
        check(
            "LabelEncoder",
            strings(["b", "c"]),
            opset=4,
            keys_strings=["a", "b"],
            values_tensor=from_array(data([2], dtype)),
        )


@pytest.mark.parametrize(
    "x", [strings([["a", "b"], ["c", ""]]), array([0, 1, 2, 3, -1], "int64")], ids=["strings", "ints"]
)
@pytest.mark.parametrize(
    "defaults", [{}, {"default_int64": 9, "default_string": "?"}], ids=["plain", "defaults"]
)
def test_both_ways(x, defaults):
    check("LabelEncoder", x, opset=1, classes_strings=["a", "b", "a"], **defaults)
    check("CategoryMapper", x, cats_strings=["a", "b", "a"], cats_int64s=[3, 1, 1], **defaults)


def test_one_hot_encoder():
    for dtype in ("float32", "float64"):
        check("OneHotEncoder", array([[1.5, NAN, -0.5], [2, 7, INF]], dtype), cats_int64s=[0, 1, 7, 1])
    check("OneHotEncoder", array([7, 0], "int32"), cats_int64s=[0, 7], zeros=0, oracle_dtype="int64")
    check("OneHotEncoder", COLUMNS["int64s"], cats_int64s=[2**60, 5])
    check("OneHotEncoder", COLUMNS["strings"].reshape(5, 1), cats_strings=["é", "a", "", "a"])
    check("OneHotEncoder", strings(["a"]), cats_strings=["b", "a"], zeros=0)


@pytest.mark.parametrize("kind", [int, str])
@pytest.mark.parametrize("shape", [[9], [1, 9], [300, 9], [0, 9]], ids=str)
def test_zip_map(kind, shape):
    check("ZipMap", uniform(shape), **labels(kind, 9, "classlabels_int64s"))


def test_zip_map_with_a_repeated_label():
    check("ZipMap", X, classlabels_strings=["b", "a", "b"])


def map_model(op, keys, values, **attributes):
    kind = helper.make_map_type_proto(onnx_type(keys), helper.make_tensor_type_proto(onnx_type(values), []))
    return ml_model(op, [helper.make_value_info("x", kind)], **attributes)


@pytest.mark.parametrize(
    ("keys", "values", "fed"),
    [
        (object, "float32", {"a": 0.1, "z": 2.0, "é": 3}),
        (object, "float32", {"a": 1}),
        ("int64", "float32", {5: 0.1, 9: 2.0}),
    ],
)
def test_dict_vectorizer(keys, values, fed):
    words = {"string_vocabulary": ["é", "b", "a", "a"]} if keys is object else {"int64_vocabulary": [9, 1, 5]}
    proto = map_model("DictVectorizer", keys, values, **words)
    (expected,) = run_onnxruntime(proto, {"x": fed})
    assert_same(run_hilt(proto, {"x": fed})[0], expected)
    assert_same(run_hilt(proto, {"x": {}})[0], np.zeros_like(expected))


def test_maps_that_onnxruntime_cannot_be_fed():
    def run(op, keys, values, fed, **attributes):
        return onnx_backend.run_model(map_model(op, keys, values, **attributes), {"x": fed})[0]

    words = {"string_vocabulary": ["b", "a"]}
    assert_same(run("DictVectorizer", object, "float64", {"a": 0.1}, **words), array([[0, 0.1]], "float64"))
    assert_same(
        run("DictVectorizer", object, "int64", {"b": 2**60 + 1}, **words), array([[2**60 + 1, 0]], "int64")
    )
    assert run("DictVectorizer", "int64", object, {1: "x"}, int64_vocabulary=[2, 1]).tolist() == [["", "x"]]
    assert_same(run("CastMap", "int64", object, {3: "1.5", 1: " -2"}), array([[-2, 1.5]]))
    assert_same(run("CastMap", "int64", object, {3: "15"}, cast_to="TO_INT64"), array([[15]], "int64"))
    with pytest.raises(InvalidArgumentError, match='"x" is not a float32'):
        run("CastMap", "int64", object, {3: "x"})


@pytest.mark.parametrize("to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
def test_cast_map(to, form):
    proto = map_model("CastMap", "int64", "float32", cast_to=to, map_form=form, max_map=5)
    feeds = {"x": {3: -1.75, 0: 0.1, 8: 1e6}}
    assert_matches(run_hilt(proto, feeds)[0], run_onnxruntime(proto, feeds)[0])


@pytest.mark.parametrize(
    ("fed", "match"),
    [
        ({"a": 1.0}, "expected a map from int64"),
        ({1: "a"}, "expected a map from int64"),
        ({1: 1.0, "a": 2.0}, "keys must be"),
        ({1.5: 1.0}, "keys must be"),
        ({1: None}, "values must be"),
        ({-1: 1.0}, "the key -1"),
        ([np.float32([1])], "expected one map"),
    ],
)
def test_bad_maps(fed, match):
    with pytest.raises(InvalidArgumentError, match=match):
        run_hilt(map_model("CastMap", "int64", "float32", map_form="SPARSE"), {"x": fed})


def test_a_map_is_padded_only_so_far():
    with pytest.raises(InvalidArgumentError, match="max_map"):
        load(map_model("CastMap", "int64", "float32", map_form="SPARSE", max_map=2**40))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "match"),
    [
        ("Scaler", [X], {"offset": [1.0], "scale": [1.0, 2.0]}, "offset and scale"),
        ("Scaler", [X[:, :1]], {"offset": [1.0, 2.0], "scale": [1.0, 2.0]}, "takes 2 features"),
        ("Scaler", [strings(["a"])], {"offset": [1.0], "scale": [1.0]}, "expected numbers"),
        ("Normalizer", [X[None]], {}, "vector or a matrix"),
        ("Binarizer", [array([1, NAN])], {}, "NaN"),
        ("Imputer", [X], {}, "exactly one"),
        ("Imputer", [X], {"imputed_value_floats": [1.0, 2.0]}, "takes 2 features"),
        ("Imputer", [X], {"imputed_value_int64s": [1]}, "expected integers"),
        ("ArrayFeatureExtractor", [X, array([3], "int64")], {}, "range"),
        ("ArrayFeatureExtractor", [X, array([-1], "int64")], {}, "range"),
        ("FeatureVectorizer", [X], {"inputdimensions": [1, 2]}, "each input"),
        ("FeatureVectorizer", [X], {"inputdimensions": [-1]}, "inputdimensions"),
        ("LabelEncoder", [X], {"keys_floats": [1.0], "values_int64s": [1, 2]}, "the keys are"),
        ("LabelEncoder", [X], {"keys_int64s": [1], "values_int64s": [1]}, "expected int64"),
        (
            "LabelEncoder",
            [X],
            {"keys_floats": [1.0], "values_int64s": [1], "default_tensor": from_array(X)},
            "default",
        ),
        ("CategoryMapper", [strings(["a"])], {"cats_strings": ["a"], "cats_int64s": [1, 2]}, "the keys are"),
        ("OneHotEncoder", [X], {"cats_int64s": [9], "zeros": 0}, "unknown"),
        ("OneHotEncoder", [strings(["a"])], {"cats_strings": ["b"], "zeros": 0}, "unknown"),
        ("OneHotEncoder", [X], {"cats_strings": ["b"]}, "expected strings"),
        ("ZipMap", [X], {"classlabels_int64s": [1, 2]}, "takes 2 features"),
        ("DictVectorizer", [X], {"int64_vocabulary": [1]}, "must be a map"),
    ],
)
def test_refused(op, inputs, attributes, match):
    check_refused(op, *inputs, match=match, **attributes)
