"""`OrtValue` and IO binding, with onnxruntime as the oracle."""

import numpy as np
import pytest
from both_modules import AFFINE, X, both_raise, model, same

NEGATE = model("(float[N, 2] x) => (float[N, 2] y) {y = Neg(x)}")


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "uint16", "int64", "bool"])
def test_a_value_shares_its_array(dtype):
    def scenario(ort):
        array = X.astype(dtype)
        value = ort.OrtValue.ortvalue_from_numpy(array)
        array[0] = 9
        before = np.array(value)
        value.update_inplace(np.zeros(6, dtype))
        return before, array, value, value.data_ptr() == array.ctypes.data, value.has_value()

    same(scenario)


def test_other_ways_to_make_one():
    def scenario(ort):
        made = [ort.OrtValue.ortvalue_from_shape_and_type([3, 2], kind) for kind in (np.float32, 1)]
        made[0].update_inplace(X)
        made[1].update_inplace(made[0])
        shared = ort.OrtValue.from_dlpack(array := X.copy())
        halves = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.ones(2, np.uint16), 16)
        strided = ort.OrtValue.ortvalue_from_numpy(X.T)
        return made, shared, shared.data_ptr() == array.ctypes.data, halves.data_type(), strided

    same(scenario)


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (RuntimeError, lambda make: make(np.array(["a"]))),
        (RuntimeError, lambda make: make([1.0])),
        (RuntimeError, lambda make: make(X, "cuda", 99)),
        (RuntimeError, lambda make: make(X.copy()).update_inplace(X[0])),
        (TypeError, lambda make: make(X.copy()).update_inplace([1])),
    ],
)
def test_wrong_values(kind, call):
    both_raise(kind, lambda ort: call(ort.OrtValue.ortvalue_from_numpy))


def test_a_value_goes_from_one_session_to_another():
    def scenario(ort):
        first, second = ort.InferenceSession(AFFINE), ort.InferenceSession(NEGATE)
        y, total = first.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)})
        del first
        return y, total, second.run_with_ort_values(["y"], {"x": y}), second.run(None, {"x": y})

    same(scenario)
    both_raise(AttributeError, lambda ort: ort.InferenceSession(NEGATE).run_with_ort_values(None, {"x": X}))
    both_raise(
        "InvalidArgument",
        lambda ort: ort.InferenceSession(NEGATE).run(
            None, {"x": ort.OrtValue.ortvalue_from_numpy(X.astype(int))}
        ),
    )


def test_a_sequence_goes_from_one_session_to_another():
    def scenario(ort):
        split = ort.InferenceSession(
            model("(float[3, 2] x) => (seq(float[1, 2]) y) {y = SplitToSequence(x)}")
        )
        join = ort.InferenceSession(
            model("(seq(float[1, 2]) x) => (float[] y) {y = ConcatFromSequence<axis = 1>(x)}")
        )
        (parts,) = split.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)})
        return parts, join.run_with_ort_values(None, {"x": parts})

    same(scenario)


def test_a_binding_reads_and_writes_the_same_memory_in_each_run():
    def scenario(ort):
        sess, x, y = ort.InferenceSession(AFFINE), X.copy(), np.zeros_like(X)
        binding = sess.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("total")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        seen = [binding.get_outputs()[0].has_value()]
        sess.run_with_iobinding(binding)
        outputs, copies = binding.get_outputs(), binding.copy_outputs_to_cpu()
        seen.append(y.copy())
        x += 10
        binding.bind_ortvalue_input("bias", ort.OrtValue.ortvalue_from_numpy(X[2]))
        sess.run_with_iobinding(binding)
        return seen, outputs, copies, y, binding.get_outputs()

    same(scenario)


def test_a_state_goes_round_by_binding():
    def scenario(ort):
        sess, value, seen = ort.InferenceSession(AFFINE), ort.OrtValue.ortvalue_from_numpy(X.copy()), []
        binding = sess.io_binding()
        for _ in range(3):
            binding.bind_ortvalue_input("x", value)
            binding.bind_output("y")
            sess.run_with_iobinding(binding)
            seen.append(value := binding.get_outputs()[0])
        binding.clear_binding_outputs()
        binding.bind_ortvalue_output(
            "y", last := ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32)
        )
        sess.run_with_iobinding(binding)
        return seen, last

    same(scenario)


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ({"z": X}, ["y"]),
        ({"x": X}, []),
        ({}, ["y"]),
        ({"x": X}, ["z"]),
        ({"x": X.astype(int)}, ["y"]),
        ({"x": X[0]}, ["y"]),
    ],
)
def test_wrong_bindings(inputs, outputs):
    def scenario(ort):
        sess = ort.InferenceSession(NEGATE)
        binding = sess.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for name in outputs:
            binding.bind_output(name)
        sess.run_with_iobinding(binding)

    both_raise(RuntimeError, scenario)


@pytest.mark.parametrize(
    "place", [np.zeros((2, 2), np.float32), np.zeros((2, 3), np.float32), np.zeros((3, 2))]
)
def test_an_output_that_does_not_fit_is_not_written(place):
    def scenario(ort):
        sess = ort.InferenceSession(NEGATE)
        binding = sess.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(place))
        sess.run_with_iobinding(binding)

    both_raise(RuntimeError, scenario)
    assert not place.any()


def test_a_binding_belongs_to_its_session():
    both_raise(
        ValueError,
        lambda ort: ort.InferenceSession(NEGATE).run_with_iobinding(
            ort.InferenceSession(NEGATE).io_binding()
        ),
    )
