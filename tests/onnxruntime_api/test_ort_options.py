"""Options and the module's functions, with onnxruntime as the oracle."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from both_modules import AFFINE, X, both_raise, model, same

import hilt.onnxruntime as ours
from hilt.onnxruntime import _environment
from hilt.onnxruntime.capi import onnxruntime_pybind11_state as state


def attributes(options):
    return {
        name: getattr(options, name)
        for name in dir(options)
        if name[0] != "_" and not callable(getattr(options, name))
    }


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_defaults(name):
    same(lambda ort: {key: str(value) for key, value in attributes(getattr(ort, name)()).items()})
    both_raise(AttributeError, lambda ort: setattr(getattr(ort, name)(), "misspelt", 1))


@pytest.mark.parametrize("name", ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel"])
def test_enums(name):
    same(
        lambda ort: {
            key: (int(own), own.name, str(own)) for key, own in getattr(ort, name).__members__.items()
        }
    )


def test_every_exception_is_there():
    theirs = onnxruntime.capi.onnxruntime_pybind11_state
    names = {
        name for name, own in vars(theirs).items() if isinstance(own, type) and issubclass(own, Exception)
    }
    assert "InvalidArgument" in names
    assert {name: getattr(state, name).__bases__ for name in names} == dict.fromkeys(names, (Exception,))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("intra_op_num_threads", 1.5),
        ("intra_op_num_threads", None),
        ("execution_mode", 1),
        ("logid", 5),
        ("enable_profiling", "no"),
    ],
)
def test_values_of_the_wrong_type(name, value):
    both_raise(TypeError, lambda ort: setattr(ort.SessionOptions(), name, value))


def test_a_session_keeps_the_options_as_they_were():
    def scenario(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.enable_cpu_mem_arena = np.int64(1), 0
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        sess = ort.InferenceSession(AFFINE, options)
        options.intra_op_num_threads = 2
        kept = sess.get_session_options()
        entry = kept.get_session_config_entry("session.intra_op.allow_spinning")
        return kept.intra_op_num_threads, kept.enable_cpu_mem_arena, entry, sess.run(None, {"x": X})

    same(scenario)
    both_raise(RuntimeError, lambda ort: ort.SessionOptions().get_session_config_entry("absent"))
    both_raise(RuntimeError, lambda ort: ort.RunOptions().get_run_config_entry("absent"))
    both_raise(RuntimeError, lambda ort: ort.set_default_logger_severity(9))


def test_free_dimensions():
    def fixed(ort):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("N", 3)
        return ort.InferenceSession(AFFINE, options)

    same(lambda ort: (fixed(ort).get_inputs(), fixed(ort).get_outputs(), fixed(ort).run(None, {"x": X})))
    both_raise("InvalidArgument", lambda ort: fixed(ort).run(None, {"x": X[:2]}))


def test_the_optimised_model_can_be_loaded(tmp_path):
    def scenario(ort):
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / ort.__name__)
        ort.InferenceSession(AFFINE, options)
        return ort.InferenceSession(options.optimized_model_filepath).run(None, {"x": X})

    same(scenario)


def test_options_that_would_change_results_raise():
    both_raise("Fail", lambda ort: ort.SessionOptions().register_custom_ops_library("absent.so"))
    options, value = ours.SessionOptions(), ours.OrtValue.ortvalue_from_numpy(X[0])
    for call in (
        lambda: options.add_initializer("bias", value),
        lambda: options.add_external_initializers(["bias"], [value]),
        lambda: options.add_session_config_entry("session.model_external_initializers_file_folder_path", "w"),
        lambda: ours.RunOptions().add_active_adapter(None),
    ):
        with pytest.raises(state.NotImplemented):
            call()


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
@pytest.mark.parametrize("threads", [1, 2])
def test_the_number_of_threads(threads):
    program = f"""if True:
        import os, numpy as np, hilt.onnxruntime as ort
        options = ort.SessionOptions()
        options.intra_op_num_threads = {threads}
        before = len(os.listdir("/proc/self/task"))
        sess = ort.InferenceSession({model("(float[N, N] x) => (float[N, N] y) {y = MatMul(x, x)}")}, options)
        sess.run(None, {{"x": np.ones((512, 512), np.float32)}})
        print(len(os.listdir("/proc/self/task")) - before + 1, len(os.sched_getaffinity(0)))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    used, cores = map(int, done.stdout.split())
    assert used == min(threads, cores)


def test_a_seed_makes_sessions_repeat(monkeypatch):
    source = model("() => (float[4] y) {y = RandomUniform<shape = [4]>()}")
    monkeypatch.setattr(_environment.settings, "seed", None)

    def draws(ort, seed):
        ort.set_seed(seed)
        sess = ort.InferenceSession(source)
        return [sess.run(None, {})[0].tolist() for _ in range(2)]

    def scenario(ort):
        first = draws(ort, 1)
        return first == draws(ort, 1), first == draws(ort, 2), first[0] == first[1]

    assert (
        ours.InferenceSession(source).run(None, {})[0][0] != ours.InferenceSession(source).run(None, {})[0][0]
    )
    same(scenario)


def test_the_functions_of_the_module():
    same(
        lambda ort: (
            ort.__version__.split(".")[:2],
            ort.disable_telemetry_events(),
            ort.get_available_providers()[-1],
        )
    )
    assert (ours.get_device() == "GPU") == ("CUDAExecutionProvider" in ours.get_available_providers())
