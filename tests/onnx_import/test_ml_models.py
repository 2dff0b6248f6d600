"""Linear models and support vector machines, against onnxruntime."""

import numpy as np
import pytest
from ml_oracle import NUMBERS, TRANSFORMS, check, check_refused, labels
from onnx_oracle import INF, NAN, array, data, uniform

from hilt.errors import UnimplementedError

KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def weights(count, seed=0, scale=1.0):
    return (data([count], seed=seed) * scale).tolist()


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 3])
def test_linear_regressor(transform, targets):
    attributes = {
        "coefficients": weights(4 * targets, scale=1 / 8),
        "targets": targets,
        "post_transform": transform,
    }
    check("LinearRegressor", data([30, 4]), ulps=256, **attributes)
    check("LinearRegressor", data([4]), intercepts=weights(targets, 1), ulps=256, **attributes)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_every_dtype_gives_float32(dtype):
    x = data([9, 4], dtype)
    check("LinearRegressor", x, coefficients=weights(4), oracle_dtype="float32")
    check(
        "SVMRegressor", x, coefficients=weights(4), rho=[1.0], kernel_params=[0.0] * 3, oracle_dtype="float32"
    )
    check("LinearClassifier", x, coefficients=weights(12), intercepts=weights(3), **labels(int, 3))
    check("SVMClassifier", x, **machine(3, "LINEAR"), **labels(int, 3))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", [int, str])
@pytest.mark.parametrize(("classes", "scores"), [(2, 1), (2, 2), (5, 5)])
def test_linear_classifier(transform, kind, classes, scores):
    attributes = {"coefficients": weights(2 * scores, scale=1 / 8), "intercepts": weights(scores, 1, 1 / 8)}
    attributes |= {"post_transform": transform, "multi_class": classes % 2, **labels(kind, classes)}
    if (scores, transform) == (1, "PROBIT"):  # onnxruntime leaves half its result unwritten.
        check_refused(
            "LinearClassifier", data([3, 2]), match="PROBIT", error=UnimplementedError, **attributes
        )
    else:
        check("LinearClassifier", data([80, 2]), ulps=256, **attributes)
        check("LinearClassifier", data([0, 2]), **attributes)


def test_scores_that_are_not_finite():
    x = array([[NAN, 1], [INF, 1], [1, INF], [-INF, 1], [1, -INF]])
    check("LinearClassifier", x, coefficients=[0.0, 1, 1, 0, 2, 2], intercepts=[0.0] * 3, **labels(int, 3))


def machine(classes, kernel, degree=3.0):
    counts = [2, 3, 1, 4, 2][:classes]
    return {
        "kernel_type": kernel,
        "kernel_params": [0.125, 0.5, degree],
        "vectors_per_class": counts,
        "support_vectors": weights(4 * sum(counts), 1),
        "coefficients": weights((classes - 1) * sum(counts), 2, 1 / 4),
        "rho": weights(classes * (classes - 1) // 2, 3, 1 / 4),
    }


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("classes", [2, 3, 5])
@pytest.mark.parametrize("kind", [int, str])
def test_svm_classifier(kernel, classes, kind):
    attributes, pairs = machine(classes, kernel) | labels(kind, classes), classes * (classes - 1) // 2
    check("SVMClassifier", data([60, 4]), ulps=64, **attributes)
    chances = {"prob_a": uniform([pairs], low=-2, high=-0.5).tolist(), "prob_b": weights(pairs, 4, 1 / 8)}
    check("SVMClassifier", data([60, 4]), ulps=64, **attributes, **chances)
    check("SVMClassifier", data([4]), ulps=64, post_transform="SOFTMAX", **attributes, **chances)


@pytest.mark.parametrize("transform", TRANSFORMS[1:4])
@pytest.mark.parametrize("classes", [2, 4])
def test_svm_transforms(transform, classes):
    attributes = machine(classes, "LINEAR") | labels(int, classes)
    check("SVMClassifier", data([40, 4]), post_transform=transform, ulps=16, **attributes)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("positive", [False, True])
def test_svm_classifier_without_support_vectors(classes, positive):
    coefficients = [abs(x) if positive else x for x in weights(4 * classes, scale=1 / 4)]
    attributes = {"coefficients": coefficients, "rho": [0.25], "kernel_params": [0.0] * 3}
    check(
        "SVMClassifier",
        data([60, 4]),
        post_transform="LOGISTIC",
        ulps=4,
        **attributes,
        **labels(str, classes),
    )


@pytest.mark.parametrize(("kernel", "degree"), [*((kernel, 2.0) for kernel in KERNELS), ("POLY", 5.0)])
@pytest.mark.parametrize("one_class", [0, 1])
def test_svm_regressor(kernel, degree, one_class):
    attributes = machine(2, kernel, degree)
    del attributes["vectors_per_class"]
    check("SVMRegressor", data([40, 4]), n_supports=5, one_class=one_class, ulps=64, **attributes)


@pytest.mark.parametrize("spread", [0, 1000])
def test_distances_far_from_the_origin_and_between_clusters(spread):
    attributes = machine(3, "RBF") | labels(int, 3)
    places = np.float32(1e5 + spread * np.arange(6))[:, None]
    attributes["support_vectors"] = (uniform([6, 4]) + places).ravel().tolist()
    check("SVMClassifier", uniform([6, 4], seed=1) + places, ulps=16, **attributes)
    x = array([[INF, 0, 0, 0], [INF, -INF, 0, 0], [NAN, 0, 0, 0], [1e30, 0, 0, 0]])
    check("SVMClassifier", x, **attributes)


LINEAR = {"coefficients": weights(12), "intercepts": weights(3), **labels(int, 3)}
SVM = machine(3, "RBF") | labels(int, 3)


@pytest.mark.parametrize(
    ("op", "attributes", "match"),
    [
        ("LinearRegressor", {"coefficients": weights(5)}, "takes 5 features"),
        ("LinearRegressor", {"coefficients": weights(4), "targets": 0}, "0 rows"),
        ("LinearRegressor", {"coefficients": weights(4), "targets": 2**60}, "rows"),
        ("LinearRegressor", {"coefficients": weights(4), "intercepts": weights(2)}, "intercepts"),
        ("LinearClassifier", LINEAR | {"coefficients": weights(13)}, "3 rows"),
        ("LinearClassifier", LINEAR | labels(str, 3), "exactly one"),
        ("LinearClassifier", LINEAR | labels(int, 4), "intercepts"),
        ("SVMClassifier", SVM | {"support_vectors": weights(6)}, "takes 1 features"),
        ("SVMClassifier", SVM | {"vectors_per_class": [3, 3]}, "vectors_per_class"),
        ("SVMClassifier", SVM | {"vectors_per_class": [-1, 4, 3]}, "vectors_per_class"),
        ("SVMClassifier", SVM | {"vectors_per_class": [2**63 - 1] * 3}, "support_vectors"),
        ("SVMClassifier", SVM | {"coefficients": weights(10)}, "coefficients"),
        ("SVMClassifier", SVM | {"rho": [1.0]}, "rho"),
        ("SVMClassifier", SVM | {"prob_a": [1.0], "prob_b": [1.0]}, "prob_a"),
        ("SVMClassifier", SVM | {"prob_a": weights(3)}, "prob_b"),
        ("SVMClassifier", SVM | {"kernel_params": [1.0]}, "kernel_params"),
        ("SVMRegressor", {"coefficients": weights(4)}, "rho"),
        (
            "SVMRegressor",
            {"coefficients": weights(4), "n_supports": 2, "support_vectors": weights(8)},
            "coefficient",
        ),
    ],
)
def test_bad_attributes(op, attributes, match):
    check_refused(op, data([2, 4]), match=match, **attributes)


def test_bad_inputs():
    check_refused("LinearClassifier", data([2, 2, 4]), match="vector or a matrix", **LINEAR)
    check_refused("SVMClassifier", data([2, 1]), match="takes 4 features", **SVM)
    check_refused(
        "SVMClassifier",
        data([2, 4]),
        match="kernel_type",
        error=UnimplementedError,
        **SVM | {"kernel_type": "X"},
    )
