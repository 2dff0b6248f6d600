"""When a function is traced, what it takes and gives, and what it refuses."""

import collections
import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hilt

Pair = collections.namedtuple("Pair", ["left", "right"])


def counted(fn, **options):
    traces = []

    def traced(*args, **kwargs):
        traces.append(None)
        return fn(*args, **kwargs)

    return hilt.function(traced, **options), traces


def test_one_trace_for_each_dtype_and_shape():
    double, traces = counted(lambda x: x * 2, jit_compile=True)
    calls = [([1], "f4", 1), ([2], "f4", 1), ([1, 2], "f4", 2), ([3], "i4", 3), (3, "i4", 4), ([4], "f4", 4)]
    for value, dtype, count in calls:
        array = np.array(value, dtype)
        for given in (array, hilt.constant(array)):
            np.testing.assert_array_equal(double(given).numpy(), array * 2, strict=True)
        assert len(traces) == count


def test_python_values_are_part_of_the_signature():
    describe, traces = counted(lambda value: hilt.constant(repr(value)))
    values = [1, 1.0, True, 0.0, -0.0, float("nan"), "1", b"1", None, (1,), [1], (1.0,), {"a": 1}, Pair(1, 2)]
    for value in values * 2:
        assert describe(value).numpy().decode() == repr(value)
    assert len(traces) == len(values)


def test_keywords_and_defaults_share_a_trace():
    traces = []

    @hilt.function
    def affine(x, scale=2.0, *, shift=0.0):
        traces.append(None)
        return x * scale + shift

    x = hilt.constant(3.0)
    assert [float(y) for y in (affine(x), affine(x, 2.0), affine(shift=0.0, x=x))] == [6, 6, 6]
    assert len(traces) == 1
    assert float(affine(x, shift=1.0)) == 7


def test_dict_arguments_go_by_key():
    difference = hilt.function(lambda given, **more: given["a"] - given["b"] + more["c"] - more["d"])
    one, ten = hilt.constant(1), hilt.constant(10)
    assert int(difference({"a": ten, "b": one}, c=ten, d=one)) == 18
    assert int(difference({"b": one, "a": ten}, d=one, c=ten)) == 18


def test_one_tensor_given_twice_is_two_arguments():
    subtract, x = hilt.function(lambda a, b: a - b), hilt.constant(5)
    assert (int(subtract(x, x)), int(subtract(x, hilt.constant(1)))) == (0, 4)


def test_results_keep_their_nesting():
    result = hilt.function(lambda x: {"z": Pair(x, None), "a": [x + 1, (2.5,)]})(hilt.constant(1))
    assert list(result) == ["z", "a"]
    assert (type(result["z"]), int(result["z"].left), result["z"].right) == (Pair, 1, None)
    assert (int(result["a"][0]), result["a"][1][0].numpy()) == (2, 2.5)
    assert hilt.function(lambda: None)() is None


def test_variables_are_known_by_identity():
    bump, traces = counted(lambda v: v.assign_add(1))
    a, b = hilt.Variable(0), hilt.Variable(10)
    assert [int(bump(v)) for v in (a, b, a, b)] == [1, 11, 2, 12]
    assert len(traces) == 2


def test_a_new_object_never_gets_a_dead_ones_trace():
    read = hilt.function(lambda v: v + 0)
    assert [int(read(hilt.Variable(n))) for n in range(20)] == list(range(20))


def test_input_signature():
    total, traces = counted(
        lambda x: hilt.reduce_sum(x), input_signature=[hilt.TensorSpec([None], "float64")]
    )
    results = [total(x).numpy() for x in ([1, 2], np.ones(5), hilt.Variable(np.ones(1)), [])]
    np.testing.assert_array_equal(results, np.array([3.0, 5, 1, 0]), strict=True)
    assert len(traces) == 1
    for args in [([[1.0]],), (hilt.constant([1]),), (), ([1.0], [1.0])]:
        with pytest.raises(TypeError):
            total(*args)


class Counter:
    def __init__(self):
        self.total = None

    @hilt.function(input_signature=[hilt.TensorSpec([], hilt.int32)])
    def add(self, amount):
        if self.total is None:
            self.total = hilt.Variable(100)
        return self.total.assign_add(amount)


def test_each_instance_has_its_own_traces():
    a, b = Counter(), Counter()
    assert [int(y) for y in (a.add(1), b.add(5), a.add(amount=2), b.add(5))] == [101, 105, 103, 110]
    gone = weakref.ref(a)
    del a
    gc.collect()
    assert gone() is None


def test_nested_function_is_traced_once():
    inner, traces = counted(lambda x: x * x)
    outer = hilt.function(lambda x: inner(inner(x)) + inner(x + 1))
    assert (int(outer(hilt.constant(2))), int(inner(hilt.constant(5))), len(traces)) == (25, 25, 1)


def test_inner_function_captures_a_traced_tensor():
    @hilt.function
    def outer(x):
        scale = hilt.function(lambda y: hilt.function(lambda: y * x)())
        return scale(scale(x + 1))

    assert [int(outer(hilt.constant(x))) for x in (2, 3)] == [12, 36]


def test_recursion_on_python_values():
    @hilt.function
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    assert int(power(hilt.constant(2), 5)) == 32


def test_threads_share_one_trace():
    square, traces = counted(lambda x: x * x)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: int(square(hilt.constant(n))), range(64))) == [
            n * n for n in range(64)
        ]
    assert len(traces) == 1


def test_one_function_serves_eager_code_and_graphs():
    offset = hilt.constant(10.0)
    fn, traces = counted(lambda x: x * x + offset)
    for value in (2.0, 3.0):
        with hilt.Graph().as_default() as graph:
            x = hilt.placeholder(hilt.float32, [])
        y = fn(x)
        with hilt.Session(graph) as sess:
            assert sess.run(y, {x: value}) == float(fn(hilt.constant(value))) == value**2 + 10
    assert len(traces) == 1


def python_if(x):
    return x if x > 0 else -x


def python_while(x):
    while x != 0:
        x = x - 1
    return x


@pytest.mark.parametrize("fn", [python_if, python_while, lambda x: list(range(x)), lambda x: x and x])
def test_python_cannot_branch_on_a_traced_tensor(fn):
    with pytest.raises(TypeError, match=r"cond.*while_loop"):
        hilt.function(fn)(hilt.constant(1))
    assert hilt.executing_eagerly()


def test_python_cannot_branch_on_a_variable():
    v = hilt.Variable(True)
    with pytest.raises(TypeError, match=r"cond.*while_loop"):
        hilt.function(lambda: 1 if v else 2)()


@pytest.mark.parametrize(
    "use",
    [
        lambda leaked: leaked + 1,
        lambda leaked: hilt.constant(1) + leaked,
        lambda leaked: hilt.function(lambda: leaked + 1)(),
        lambda leaked: hilt.function(lambda x: x)(leaked),
        lambda leaked: hilt.Variable(1).assign(leaked),
    ],
)
def test_leaked_tensor_is_refused(use):
    leaks = []
    hilt.function(lambda x: leaks.append(x + 1))(hilt.constant(1))
    with pytest.raises(TypeError, match="made in a traced function"):
        use(leaks[0])


def test_failed_trace_is_tried_again():
    divisors = [2, 0]
    fn = hilt.function(lambda x: x * (4 // divisors.pop()))
    with pytest.raises(ZeroDivisionError):
        fn(hilt.constant(3))
    assert int(fn(hilt.constant(3))) == 6


@pytest.mark.parametrize(
    "make",
    [collections.deque, lambda items: collections.UserDict(enumerate(items))],
    ids=["deque", "UserDict"],
)
def test_a_container_whose_changes_would_be_missed_is_refused(make):
    with pytest.raises(TypeError, match="cannot take"):
        hilt.function(lambda items: hilt.identity(items[0]))(make([1]))


def test_equal_records_of_other_types_have_their_own_traces():
    record = dataclasses.make_dataclass("Record", ["value"], frozen=True)
    fn = hilt.function(lambda given: hilt.constant(given.value))
    assert [fn(record(1)).dtype, fn(record(1.0)).dtype] == [hilt.int32, hilt.float32]


def test_equal_receivers_have_their_own_traces():
    @dataclasses.dataclass
    class Layer:
        @hilt.function
        def read(self):
            return self.weight + 0

    first, second = Layer(), Layer()
    first.weight, second.weight = hilt.Variable(1), hilt.Variable(2)
    assert [int(first.read()), int(second.read())] == [1, 2]


def test_input_signature_covers_a_default():
    fn = hilt.function(lambda x, y=2.0: x * y, [hilt.TensorSpec([], hilt.float32)] * 2)
    assert float(fn(3.0)) == 6


@pytest.mark.parametrize("protocol", [["__array__"], ["__dlpack__", "__dlpack_device__"]])
def test_another_librarys_array_is_a_tensor(protocol):
    values = np.float32([1, 2])
    foreign = type("Foreign", (), {name: staticmethod(getattr(values, name)) for name in protocol})()
    double = hilt.function(lambda x: x * 2)
    assert double(foreign).numpy().tolist() == [2, 4]
    values[:] = 10
    assert double(foreign).numpy().tolist() == [20, 20]


def test_a_record_with_a_variable_is_traced_once():
    record, traces = dataclasses.make_dataclass("Record", ["count"], frozen=True)(hilt.Variable(0)), []
    step = hilt.function(lambda own: traces.append(1) or own.count.assign_add(1))
    for _ in range(3):
        step(record)
    assert (len(traces), int(record.count.numpy())) == (1, 3)
