"""A graph is freed with the last thing that refers to it, and until then its elements are themselves."""

import copy
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

import hilt
import hilt.compat.v1 as tf

MODEL = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 18]>
    step (float[2] x, float[2] state) => (float[2] y, float[2] next) {
        next = Add(x, state)
        y = Neg(next)
    }
""").SerializeToString()


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def loaded():
    graph = hilt.load(MODEL)
    graph.outputs["twice"] = graph.outputs["y"] * 2
    assert [op.outputs[0].op for op in graph.get_operations()] == graph.get_operations()
    sess = hilt.Session(graph)
    stream = sess.stream(graph.outputs, {"state": "next"}, {"state": [1, 1]})
    assert stream.fork().step({graph.inputs["x"]: [1, 2]})["twice"].tolist() == [-4, -6]
    assert hilt.debug.first_nonfinite(sess, "y", {"x": [1, 2], "state": [1, 1]}) is None
    return graph


def trained():
    with tf.Graph().as_default() as graph, tf.Session() as sess:
        w, queue = tf.Variable(1.0), tf.FIFOQueue(1, tf.float32)
        cube = tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * w), [0, 1.0])[1]
        loss = tf.cond(cube > 0, lambda: cube * cube, lambda: cube)
        step = tf.train.AdamOptimizer().minimize(loss, tf.train.get_or_create_global_step())
        tf.get_collection_ref("own").extend([loss, step, queue])
        sess.run(tf.global_variables_initializer())
        sess.run(step)
    return graph


def with_a_function():
    offset = hilt.constant(1.0)
    with hilt.Graph().as_default() as graph:
        w = hilt.Variable(2.0)
        hilt.function(lambda x: x * w + offset)(offset * w)
    return graph


@pytest.mark.parametrize("build", [loaded, trained, with_a_function])
def test_a_dropped_graph_goes_at_once(build):
    graph = weakref.ref(build())
    assert graph() is None


def test_a_dropped_function_frees_its_traces_at_once():
    graphs, w = [], hilt.Variable(2.0)

    def scaled(x):
        graphs.append(weakref.ref(x.graph))
        return hilt.cond(x > 0, lambda: x * w * hilt.constant(3.0), lambda: x)

    function = hilt.function(scaled)
    with hilt.GradientTape() as tape:
        y = function(hilt.constant(5.0))
    assert (float(tape.gradient(y, w)), graphs[0]() is not None) == (15, True)
    del function
    assert graphs[0]() is None


def test_a_dropped_session_frees_variables_that_eager_ops_have_used():
    # In a new process, as an allocator that has large free blocks uses those, and keeps them.
    program = """if True:
        import gc, hilt, psutil
        gc.disable()
        with hilt.Graph().as_default() as graph:
            size = hilt.placeholder(hilt.int32, [1])
            w = hilt.Variable(hilt.ones(size), validate_shape=False)
        sess = hilt.Session(graph)
        sess.run(w.initializer, {size: [16 << 20]})
        with hilt.Context.from_session(sess):
            assert w.is_initialized()
        before = psutil.Process().memory_info().rss
        del sess
        print(before - psutil.Process().memory_info().rss)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert int(done.stdout) > 48 << 20


@pytest.mark.parametrize(
    "pick",
    [
        lambda graph: graph.get_tensor_by_name("Variable:0"),
        lambda graph: graph.get_operation_by_name("Variable"),
        lambda graph: graph.get_collection("variables")[0],
        lambda graph: graph.get_collection("own")[2],
    ],
    ids=["tensor", "op", "variable", "queue"],
)
def test_an_element_keeps_its_graph_and_stays_itself(pick):
    element = pick(trained())
    assert pick(element.graph) is element
    graph = weakref.ref(element.graph)
    del element
    assert graph() is None


def test_a_variable_that_only_its_graph_has_is_whole():
    class Tagged(tf.Variable):
        pass

    with tf.Graph().as_default() as graph:
        tf.add_to_collection("tagged", Tagged([1.0, 2.0], name="w"))
    graph.get_collection("variables")[0].tag = 7
    (w,) = graph.get_collection("trainable_variables")
    assert (type(w), w.tag, w.name) == (Tagged, 7, "w:0")
    assert w is graph.get_collection("tagged")[0]
    sess = hilt.Session(graph)
    sess.run(w.initializer)
    assert sess.run(w.assign_add(w.initial_value)).tolist() == [2, 4]


def test_changes_to_a_graphs_lists_and_dicts_last_but_not_those_to_their_copies():
    graph = hilt.load(MODEL)
    graph.outputs.pop("next")
    copy.copy(graph.outputs).clear()
    graph.inputs = {"only": graph.inputs["x"]}
    assert (list(graph.outputs), graph.inputs["only"].name) == (["y"], "x")
    graph.get_collection_ref("own").extend([graph.outputs["y"], 1])
    own = graph.get_collection_ref("own")
    graph.add_to_collection("own", "last")
    del own[1]
    assert own is graph.get_collection_ref("own")
    del own
    assert graph.get_collection("own") == [graph.outputs["y"], "last"]


def test_threads_find_the_same_tensor():
    graph, interval = hilt.load(MODEL), sys.getswitchinterval()

    def agrees(_):
        return all(graph.get_tensor_by_name("y") is graph.get_tensor_by_name("y") for _ in range(2000))

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(agrees, range(4)))
    finally:
        sys.setswitchinterval(interval)


def test_a_weight_goes_with_its_model(tmp_path):
    model = onnx.load_from_string(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(8192, np.float32), "unused"))
    onnx.save(model, tmp_path / "model.onnx")
    sess = hilt.Session(hilt.load(tmp_path / "model.onnx"))
    assert any(own.path.endswith("model.onnx") for own in psutil.Process().open_files())
    del sess
    assert not any(own.path.startswith(str(tmp_path)) for own in psutil.Process().open_files())
