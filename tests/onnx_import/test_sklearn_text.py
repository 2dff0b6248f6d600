"""scikit-learn's vectorizers of text, as skl2onnx exports them."""

import numpy as np
import pytest
from onnx_oracle import assert_same, load, run_hilt, run_onnxruntime
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

CORPUS = [
    "This is the first document.",
    "This document is the second document, is it not?",
    "And this is the third one: no 3",
    "Is this the first document? The very first",
]
UNSEEN = ["", "?!", "THE FIRST the first", "nothing known", "Ünïcode document 日本語 first"]


def exported(vectorizer, shape, **options):
    inputs = [("x", StringTensorType(shape))]
    return to_onnx(
        vectorizer.fit(CORPUS), initial_types=inputs, options={type(vectorizer): options}, target_opset=18
    )


@pytest.mark.parametrize("shape", [[None], [None, 1]], ids=str)
@pytest.mark.parametrize(
    ("vectorizer", "options"),
    [
        (CountVectorizer(), {}),
        (CountVectorizer(ngram_range=(1, 3), binary=True), {}),
        (CountVectorizer(lowercase=False, ngram_range=(2, 2)), {"separators": [" ", r"[.,?:]"]}),
        (CountVectorizer(stop_words=["is", "the"]), {}),
        (CountVectorizer(analyzer="char", ngram_range=(1, 2)), {}),
        (TfidfVectorizer(norm=None), {}),
        (TfidfVectorizer(norm=None, sublinear_tf=True, ngram_range=(1, 2)), {"tokenexp": r"\b\w\w+\b"}),
    ],
    ids=str,
)
def test_against_onnxruntime(vectorizer, options, shape):
    # onnxruntime needs its locale to be installed, and this one always is.
    proto = exported(vectorizer, shape, locale="C.UTF-8", **options)
    assert load(proto).unsupported_ops() == []
    for texts in CORPUS + UNSEEN, CORPUS[:1], [""]:
        feeds = {"x": np.array(texts, object).reshape(-1, *shape[1:])}
        assert_same(run_hilt(proto, feeds)[0], run_onnxruntime(proto, feeds)[0], ulps=2)


@pytest.mark.parametrize("vectorizer", [CountVectorizer(), TfidfVectorizer(norm=None)], ids=str)
def test_the_default_export_against_scikit_learn(vectorizer):
    texts = CORPUS + UNSEEN
    (y,) = run_hilt(exported(vectorizer, [None, 1]), {"x": np.array(texts, object)[:, None]})
    assert_same(y, vectorizer.transform(texts).toarray().astype("float32"), ulps=2)
