"""The old spellings and defaults of `hilt.compat.v1`, against TensorFlow's own `compat.v1`."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
import tensorflow
from samples import array, data, nonzero, uniform
from tf_oracle import STATIC, Arg, Case, build, call, check, dims, each, op, run_hilt

import hilt
from hilt.compat import v1

REAL = tensorflow.compat.v1
X, CUBE, IMAGE = data((2, 3)), data((2, 3, 4)), data((2, 5, 6, 3))
ROUNDED = {"ulps": 16, "atol": 4}
both = pytest.mark.parametrize("tf", [REAL, v1], ids=["tensorflow", "hilt"])


def arithmetic_cases():
    for dtype in ["int32", "int64", "float32", "float64"]:  # Integers are floored, and keep their dtype.
        yield call("div", data((5, 7), dtype), nonzero(data((7,), dtype)), options={"ulps": 1})
    yield Case("div-by-python", lambda m, x: m.div(x, -2, name="half"), array([7, -7, 0], "int32"))
    yield Case("div-of-python", lambda m: [m.div(10, 4), m.div(10.0, 4.0)])
    yield call("log", uniform((7,), low=0.5), options=ROUNDED)
    for name in ["add", "multiply", "maximum", "less", "math.subtract"]:
        yield call(name, X, data((3,)))


def reduction_cases():
    for name in ["sum", "mean", "max", "min", "prod", "all", "any"]:
        x = data((2, 3, 4), "bool") if name in ("all", "any") else CUBE
        for kwargs in [{"reduction_indices": [0, 2]}, {"axis": 1, "keep_dims": True}, {"keepdims": True}]:
            yield call(f"reduce_{name}", x, options=ROUNDED, **kwargs)
    yield call("reduce_sum", CUBE, reduction_indices=0, keep_dims=False)
    yield call("math.reduce_sum", CUBE, reduction_indices=-1, keep_dims=True)
    yield call("reduce_sum", CUBE, Arg([1]), True)
    for name in ["argmax", "argmin"]:
        yield call(name, CUBE)
        yield call(name, CUBE, dimension=2)
        yield call(name, CUBE, axis=1, output_type="int32")
        yield call(name, CUBE, 1, "third_is_the_name")


def array_cases():
    yield call("expand_dims", X, dim=1)
    yield call("expand_dims", X, dim=0)
    yield call("expand_dims", X, Arg(-1))
    yield call("squeeze", data((1, 3, 1)), squeeze_dims=[2])
    yield call("squeeze", data((1, 3, 1)), [0])
    for name in ["shape", "size"]:
        yield Case(name, lambda m, x, name=name: getattr(m, name)(x, "second_is_the_name", m.int64), X)
    for name in ["zeros_like", "ones_like"]:
        yield Case(name, lambda m, x, name=name: getattr(m, name)(tensor=x, dtype="int32", optimize=False), X)
    yield call("transpose", X, [1, 0], "third_is_the_name")
    yield call("pad", X, [[1, 0], [0, 2]], "CONSTANT", "fourth_is_the_name", 7.0)
    yield call("gather", CUBE, array([2, 0], "int32"), None, "fourth_is_the_name", 1)
    yield call("gather_nd", CUBE, array([[1, 2]], "int32"), "third_is_the_name")


def where_cases():
    for shape in [(3,), (3, 3), (3, 2, 3), (3, 0)]:  # A vector picks rows, where today it would pick columns.
        yield call("where", array([1, 0, 0], "bool"), data(shape), data(shape, seed=1))
    for dtype in ["float32", "int64", "string"]:
        yield call("where", data((4, 3), "bool"), data((4, 3), dtype), data((4, 3), dtype, 1))
    yield call("where", array(False, "bool"), X, X + 1)
    yield call("where", data((4, 3), "bool"))
    yield call("where_v2", array([1, 0, 0], "bool"), data((3, 3)), data((3, 1), seed=1))


def nn_cases():
    for name in ["nn.softmax", "nn.log_softmax"]:
        for kwargs in [{}, {"dim": 0}, {"axis": 1}]:
            yield call(name, CUBE, options={**ROUNDED, "needs_rank": True}, **kwargs)
    w, ones = data((3, 2, 3, 4)), [1, 1, 1, 1]
    for key in ["filter", "filters"]:
        yield Case(
            f"conv2d-{key}",
            lambda m, x, w, key=key: m.nn.conv2d(x, strides=ones, padding="SAME", **{key: w}),
            IMAGE,
            w,
        )
    yield call("nn.conv2d", IMAGE, w, [1, 2, 2, 1], "VALID", True, "NHWC")
    yield call("nn.conv2d", IMAGE, w, ones, "VALID", use_cudnn_on_gpu=False)
    yield Case(
        "conv1d-value",
        lambda m, x, w: m.nn.conv1d(value=x, filters=w, stride=2, padding="SAME"),
        CUBE,
        data((2, 4, 5)),
    )
    for name in ["nn.max_pool", "nn.avg_pool"]:
        window = op(name, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="SAME")
        yield Case(name, window, IMAGE, **ROUNDED)
    yield call("nn.dropout", X, 1.0)
    yield call("nn.dropout", X, rate=0.0)


@each([*arithmetic_cases(), *reduction_cases(), *array_cases(), *where_cases(), *nn_cases()])
def test_old_spellings(case):
    check(case, REAL, v1)


@each(
    [
        call("reduce_sum", X, axis=0, reduction_indices=0),
        call("reduce_max", X, keepdims=True, keep_dims=True),
        call("argmax", X, axis=0, dimension=0),
        call("expand_dims", X, axis=0, dim=0),
        call("expand_dims", X),
        call("squeeze", data((1, 3)), axis=[0], squeeze_dims=[0]),
        call("nn.softmax", X, axis=0, dim=0),
        call("nn.dropout", X, keep_prob=0.5, rate=0.5),
        call("where", data((2, 3), "bool"), X),
        call("where", data((3,), "bool"), X, X),
        call("where", data((2, 1), "bool"), X, X),
        call("where", data((2, 3), "bool"), X, data((3,))),
    ]
)
def test_refused(case):
    for module in [REAL, v1]:
        with pytest.raises(ValueError):
            build(module, case.fn, case.inputs, STATIC)


def test_old_spellings_stay_out_of_the_main_module():
    assert not hasattr(hilt, "div")
    with pytest.raises(TypeError):
        run_hilt(op("reduce_sum", keep_dims=True), [X], STATIC)


@both
def test_dropout_takes_the_probability_to_keep(tf):
    with tf.Graph().as_default(), tf.Session() as sess:
        keep = tf.placeholder(tf.float32, [])
        x = tf.ones([40_000])
        for y in sess.run([tf.nn.dropout(x, 0.25), tf.nn.dropout(x, keep_prob=keep)], {keep: 0.25}):
            assert np.unique(y).tolist() == [0, 4]
            assert abs(np.mean(y == 4) - 0.25) < 0.015  # seven standard errors


@both
def test_old_random_names(tf):
    with tf.Graph().as_default() as graph:
        tf.set_random_seed(3)
        fetches = [tf.random_normal([50], mean=100.0), tf.random_uniform([50], 2.0, 3.0)]
    with tf.Session(graph=graph) as one, tf.Session(graph=graph) as other:
        normal, uniform = one.run(fetches)
        np.testing.assert_array_equal(other.run(fetches), [normal, uniform])
    assert 90 < normal.min() < normal.max() < 110
    assert 2 <= uniform.min() < uniform.max() <= 3


@both
def test_a_session_block_sets_the_defaults_and_closes(tf):
    graph = tf.Graph()
    with tf.Session("", graph, tf.ConfigProto(intra_op_parallelism_threads=1)) as sess:
        assert sess.graph is graph
        assert tf.get_default_graph() is graph
        x = tf.placeholder(tf.int32, shape=[None], name="x")
        y = x * 2
        assert (y.graph, x.name, dims(y.shape)) == (graph, "x:0", [None])
        assert y.eval({x: [1, 2]}).tolist() == [2, 4]
        assert y.eval(feed_dict={"x:0": [3]}, session=sess).tolist() == [6]
        assert y.op.run({x: [1]}) is None
    assert tf.get_default_graph() is not graph
    with pytest.raises(RuntimeError):
        sess.run(y, {x: [1]})


@both
def test_eval_needs_a_session(tf):
    with tf.Graph().as_default():
        y = tf.constant(1) + 1
        sess = tf.Session()
        with pytest.raises(ValueError, match="session"):
            y.eval()
        assert y.eval(session=sess) == 2
        sess.close()


@both
def test_errors_have_their_old_home(tf):
    with tf.Graph().as_default(), tf.Session() as sess:
        x = tf.placeholder(tf.float32, name="unfed")
        with pytest.raises(tf.errors.InvalidArgumentError, match="unfed"):
            sess.run(x + 1)


@pytest.mark.parametrize("switch", ["disable_eager_execution", "disable_v2_behavior"])
def test_a_script_on_the_global_graph(switch):
    script = f"""
        import hilt.compat.v1 as tf

        tf.{switch}()
        a = tf.constant(10, name="a")
        with tf.Session() as sess:
            print(sess.run(tf.div(a, 4)), a.name, tf.constant(1, name="a").name)
        tf.reset_default_graph()
        print(tf.constant(1, name="a").name, a.graph is tf.get_default_graph())
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["2 a:0 a_1:0", "a:0 False"]


@pytest.mark.parametrize("where", ["options", "config"])
def test_timeouts_in_milliseconds(where):
    config = v1.ConfigProto(operation_timeout_in_ms=20 if where == "config" else 0)
    with v1.Session(graph=v1.Graph(), config=config) as sess:
        x = y = v1.placeholder(v1.float32, [None, None])
        for _ in range(2000):
            y = v1.matmul(y, x)
        options = v1.RunOptions(timeout_in_ms=20) if where == "options" else None
        with pytest.raises(v1.errors.DeadlineExceededError):
            sess.run(y, {x: np.eye(1024)}, options)


@pytest.mark.parametrize(("old", "new"), [(v1, hilt), (v1.math, hilt.math), (v1.nn, hilt.nn)])
def test_all_of_hilt_is_there(old, new):
    assert {name for name in new.__all__ if hasattr(old, name)} == set(new.__all__) <= set(old.__all__)


@both
def test_a_callable_that_accepts_options(tf):
    with tf.Graph().as_default(), tf.Session() as sess:
        x = tf.placeholder(tf.int32, [])
        call = sess.make_callable(tf.mod(x, 4), [x], accept_options=True)
        assert call(7, options=tf.RunOptions(timeout_in_ms=60_000)) == 3


@pytest.mark.parametrize("accept_options", [False, True])
def test_a_callable_counts_its_arguments(accept_options):
    with v1.Graph().as_default(), v1.Session() as sess:
        x = v1.placeholder(v1.int32, [])
        with pytest.raises(TypeError, match="expected 1 arguments, but got 2"):
            sess.make_callable(x, [x], accept_options)(1, 2)


@both
def test_a_oneof_is_tested_and_cleared_by_its_own_name(tf):
    attr = tf.AttrValue(i=0)
    assert attr.HasField("value")
    for _ in range(2):
        attr.ClearField("value")
        assert (attr.HasField("value"), attr.WhichOneof("value"), attr.SerializeToString()) == (
            False,
            None,
            b"",
        )


@both
def test_a_noise_shape_takes_unknown_sizes_from_the_input(tf):
    with tf.Graph().as_default(), tf.Session() as sess:
        rows = sess.run(tf.nn.dropout(tf.ones([200, 3]), rate=0.5, noise_shape=[None, 1]))
    assert np.unique(rows, axis=0).tolist() == [[0] * 3, [2] * 3]


@pytest.mark.parametrize("code", [1, 3, 4, 14, 19])
def test_dtype_limits(code):
    ours, theirs = v1.as_dtype(code), REAL.as_dtype(code)
    assert (ours.name, ours.min, ours.max) == (theirs.name, theirs.min, theirs.max)


@both
def test_a_loop_unpacks_only_a_lone_tensor(tf):
    with tf.Graph().as_default(), tf.Session() as sess:
        pair = tf.while_loop(lambda p: p[0] < 3, lambda p: [(p[0] + 1, p[1] * 2)], [(0, 1)])
        lone = tf.while_loop(lambda i: i < 3, lambda i: i + 1, [0])
        assert sess.run([pair, lone]) == [[(3, 8)], 3]


@both
def test_an_interactive_session_makes_its_graph_the_default(tf):
    with tf.Graph().as_default() as outer:
        graph = tf.Graph()
        sess = tf.InteractiveSession(graph=graph)
        x = tf.constant(2) + 3
        assert (x.graph, x.eval()) == (graph, 5)
        sess.close()
        assert tf.get_default_graph() is outer
        with graph.as_default():
            sess = tf.InteractiveSession(graph=graph)
        assert tf.constant(1).eval() == 1
        with graph.as_default():
            sess.close()
        assert (tf.get_default_graph(), tf.get_default_session()) == (outer, None)
