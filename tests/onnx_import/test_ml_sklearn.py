"""scikit-learn's estimators as skl2onnx exports them, against onnxruntime."""

import asyncio

import numpy as np
import pytest
from ml_oracle import assert_matches
from onnx_oracle import load, onnxruntime_session
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import ensemble, linear_model, preprocessing, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import hilt

pytestmark = pytest.mark.filterwarnings("ignore")

X, CLASSES = make_classification(300, 6, n_informative=4, n_classes=3, random_state=0)
X, TRAINED = X.astype(np.float32), 200
TARGETS = {"three names": np.array(["oak", "ash", "élm"])[CLASSES], "two numbers": np.where(CLASSES, 7, 3)}
FEW = {"n_estimators": 12}

CLASSIFIERS = {
    "tree": DecisionTreeClassifier,
    "forest": lambda: ensemble.RandomForestClassifier(**FEW),
    "extra trees": lambda: ensemble.ExtraTreesClassifier(**FEW),
    "boosting": lambda: ensemble.GradientBoostingClassifier(**FEW),
    "adaboost": lambda: ensemble.AdaBoostClassifier(n_estimators=4),
    "bagging": lambda: ensemble.BaggingClassifier(n_estimators=3, max_features=4),
    "logistic": lambda: make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
    "ridge": linear_model.RidgeClassifier,
    "linear svm": svm.LinearSVC,
    "svm": svm.SVC,
    "svm with probabilities": lambda: svm.SVC(probability=True),
    "calibrated": lambda: CalibratedClassifierCV(svm.LinearSVC(), cv=2),
    "one against the rest": lambda: OneVsRestClassifier(linear_model.LogisticRegression()),
    "bayes": GaussianNB,
    "neighbours": KNeighborsClassifier,
    "perceptron": lambda: make_pipeline(preprocessing.Normalizer(), MLPClassifier([8], max_iter=20)),
    "selected": lambda: make_pipeline(SelectKBest(k=4), PCA(3), linear_model.SGDClassifier("log_loss")),
}
OTHERS = {
    "tree": DecisionTreeRegressor,
    "forest": lambda: ensemble.RandomForestRegressor(**FEW),
    "boosting": lambda: ensemble.GradientBoostingRegressor(**FEW),
    "isolation": lambda: ensemble.IsolationForest(n_estimators=3),
    "ridge": lambda: make_pipeline(preprocessing.RobustScaler(), linear_model.Ridge()),
    "svm": lambda: make_pipeline(preprocessing.MaxAbsScaler(), svm.SVR()),
    "one class": svm.OneClassSVM,
    "bins": lambda: preprocessing.KBinsDiscretizer(encode="onehot-dense"),
    "binarizer": preprocessing.Binarizer,
}


def compare(proto, *runs):
    graph, oracle = load(proto), onnxruntime_session(proto)
    assert graph.unsupported_ops() == []
    with hilt.Session(graph) as sess:
        for fed in runs:
            feeds = {proto.graph.input[0].name: fed}
            for value, expected in zip(
                sess.run(list(graph.outputs), feeds), oracle.run(None, feeds), strict=True
            ):
                assert_matches(value, expected, ulps=256)


def check(estimator, x, y, **options):
    estimator.set_params(**{name: 0 for name in estimator.get_params() if name.endswith("random_state")})
    estimator.fit(x[:TRAINED], y[:TRAINED])
    compare(to_onnx(estimator, x[:1], target_opset={"": 18, "ai.onnx.ml": 3}, **options), x[TRAINED:], x[-1:])


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("targets", TARGETS)
def test_classifiers(name, targets):
    check(CLASSIFIERS[name](), X, TARGETS[targets])


@pytest.mark.parametrize("name", OTHERS)
def test_regressors_and_transformers(name):
    check(OTHERS[name](), X, X[:, 0] * X[:, 1] + CLASSES)


def test_doubles():
    check(ensemble.RandomForestClassifier(**FEW), X.astype(np.float64), CLASSES, options={"zipmap": False})


def test_missing_values():
    x = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.float32("nan"), X)
    check(make_pipeline(SimpleImputer(), ensemble.RandomForestClassifier(**FEW)), x, CLASSES)


def test_categories():
    numbers = np.rint(X).astype(np.int64)
    columns = make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0, 1]),
        (preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), [2, 3]),
    )
    for x in (numbers, numbers.astype(str).astype(object)):
        types = {"initial_types": [("X", StringTensorType([None, 6]))]} if x.dtype == object else {}
        check(make_pipeline(columns, linear_model.LogisticRegression()), x, CLASSES, **types)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_missing_number_is_no_category(dtype):
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    known, fed = dtype([[0], [1], [2]]), dtype([[np.nan], [0], [2]])
    graph = load(to_onnx(encoder.fit(known), known[:1]))
    (encoded,) = hilt.Session(graph).run(list(graph.outputs), {"X": fed})
    np.testing.assert_array_equal(encoded, encoder.transform(fed))


def test_dicts_in_and_out():
    rows = [{f"f{index}": float(value) for index, value in enumerate(row) if value > 0} for row in X]
    pipeline = make_pipeline(DictVectorizer(sparse=False), DecisionTreeClassifier(random_state=0)).fit(
        rows, CLASSES
    )
    fed = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    compare(to_onnx(pipeline, initial_types=[("X", fed)]), *filter(None, rows[:20]))


@pytest.mark.parametrize("name", ["forest", "logistic", "svm with probabilities"])
def test_a_batch_of_runs(name):
    proto = to_onnx(CLASSIFIERS[name]().fit(X, TARGETS["three names"]), X[:1])
    graph, oracle = load(proto), onnxruntime_session(proto)
    runs = [{"X": X[start : start + count]} for start, count in enumerate([1, 1, 1, 4, 4])]

    async def together(sess):
        return await asyncio.gather(*(sess.run_async(list(graph.outputs), feeds) for feeds in runs))

    with hilt.Session(graph) as sess:
        for feeds, values in zip(runs, asyncio.run(together(sess)), strict=True):
            for value, expected in zip(values, oracle.run(None, feeds), strict=True):
                assert_matches(value, expected, ulps=256)
