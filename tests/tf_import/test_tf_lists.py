"""TensorFlow 1's tensor arrays and TensorFlow 2's tensor lists."""

import pytest
import tensorflow as tf
from samples import array, data
from tf_graphs import (
    BOTH,
    RANKED,
    SIZED,
    Case,
    Run,
    apply,
    arg,
    check,
    check_invalid,
    check_program,
    each,
    v1,
)

KINDS = ["float32", "int64", "bool", "string"]


def written(x, **options):
    return tf.TensorArray(x.dtype, 3, **options).write(2, x[0]).write(0, x[1]).write(1, x[3])


def unstacked(x, **options):
    return tf.TensorArray(x.dtype, tf.shape(x)[0], **options).unstack(x)


def read_twice(x):
    items = written(x, clear_after_read=False)
    return items.read(2), items.read(2), items.stack(), items.size()


def grown(x):
    items = tf.TensorArray(x.dtype, 0, dynamic_size=True).write(0, x[1]).write(1, x[0])
    return items.size(), items.stack()


def filled_in_a_loop(x):
    def body(i, items):
        return i + 1, tf.cond(i < 2, lambda: items.write(i, x[: i + 1]), lambda: items.write(i, x[i:]))

    start = tf.TensorArray(x.dtype, 0, dynamic_size=True, infer_shape=False)
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], body, (0, start))[1].concat()


def ragged(x):
    items = tf.TensorArray(x.dtype, 3, infer_shape=False, clear_after_read=False).split(x, [1, 0, 3])
    return items.read(1), items.read(2), items.concat()


ARRAYS = {
    "stack": lambda x: written(x).stack(),
    "read twice": read_twice,
    "unstack": lambda x: unstacked(x).read(1),
    "gather": lambda x: unstacked(x, clear_after_read=False).gather([3, 0, 3]),
    "scatter": lambda x: tf.TensorArray(x.dtype, 4).scatter([2, 0, 3, 1], x).stack(),
    "concat": lambda x: written(x).concat(),
    "split": ragged,
    "dynamic_size": grown,
    "loop": filled_in_a_loop,
}


def arrays():
    """In a function these are tensor lists."""
    for name, fn in ARRAYS.items():
        for dtype in KINDS if name in ("stack", "scatter") else KINDS[:1]:
            yield Case(name, fn, data((4, 2), dtype))
    x = data((4, 2))
    yield Case("gap", lambda x: tf.TensorArray(x.dtype, 3, element_shape=[2]).write(1, x[0]).stack(), x)
    yield Case("unwritten", lambda: tf.TensorArray("int32", 3, element_shape=[2]).read(1))
    yield Case("empty", lambda: tf.TensorArray("float32", 0, element_shape=[2, 3]).stack())
    yield Case("empty", lambda x: unstacked(x).stack(), x[:0], forms=SIZED)
    yield Case("lengths", concat_lengths, x, forms=[form for form in RANKED if form != "function"])


def concat_lengths(x):
    handle, flow = apply("TensorArrayV3", 2, dtype=x.dtype)
    flow = apply("TensorArraySplitV3", handle, x, tf.constant([3, 1], "int64"), flow)
    return apply("TensorArrayConcatV3", handle, flow, dtype=x.dtype)


def listed(x, shape=-1):
    return apply("TensorListFromTensor", x, shape)


def stack(items, like, shape=-1, **attrs):
    return apply("TensorListStack", items, shape, element_dtype=like.dtype, **attrs)


def item(items, index, like, shape=-1):
    return apply("TensorListGetItem", items, index, shape, element_dtype=like.dtype)


def reserved(x, shape, size):
    return apply("TensorListReserve", shape, size, element_dtype=x.dtype)


def pushed(x, most=-1):
    items = apply("EmptyTensorList", -1, most, element_dtype=x.dtype)
    return apply("TensorListPushBack", apply("TensorListPushBack", items, x[1]), x[0])


def popped(x):
    items, last = apply("TensorListPopBack", pushed(x), -1, element_dtype=x.dtype)
    return last, stack(items, x), apply("TensorListLength", items)


def forked(x):
    """A list is a value: setting an item leaves the old list as it was."""
    old = listed(x)
    return [stack(items, x) for items in [*(apply("TensorListSetItem", old, i, x[3]) for i in (0, 1)), old]]


def set_one(x, shape, index=1, **attrs):
    return apply("TensorListSetItem", reserved(x, shape, 3), index, x[0], **attrs)


def split(x):
    return apply("TensorListSplit", x, [-1, 2], tf.constant([1, 0, 3], "int64"))


LISTS = {
    "Stack": lambda x: stack(listed(x), x, num_elements=4),
    "GetItem": lambda x: item(listed(x), 2, x),
    "PushBack": lambda x: stack(pushed(x, 2), x),
    "PopBack": popped,
    "SetItem": forked,
    "SetItem beyond the end": lambda x: stack(set_one(x, [2], 4, resize_if_index_out_of_bounds=True), x),
    "zeros of the list's shape": lambda x: item(reserved(x, [2], 3), 1, x),
    "zeros of the reader's shape": lambda x: stack(reserved(x, -1, 3), x, [2]),
    "zeros of another item's shape": lambda x: [stack(set_one(x, [-1]), x), item(set_one(x, -1), 0, x)],
    "Stack of nothing": lambda x: stack(reserved(x, [2], 0), x),
    "Gather": lambda x: apply("TensorListGather", listed(x), [3, 0, 3], -1, element_dtype=x.dtype),
    "Gather of gaps": lambda x: apply("TensorListGather", set_one(x, [2]), [0, 1], -1, element_dtype=x.dtype),
    "Scatter": lambda x: stack(apply("TensorListScatter", x, [2, 0, 5, 1], [2]), x),
    "ScatterV2": lambda x: [stack(apply("TensorListScatterV2", x, [2, 0, 3, 1], [2], n), x) for n in (-1, 6)],
    "ScatterInto": lambda x: stack(apply("TensorListScatterIntoExistingList", listed(x), x[:2], [4, 0]), x),
    "Split": lambda x: [item(split(x), index, x) for index in (1, 2)],
    "Concat": lambda x: apply("TensorListConcat", split(x), element_dtype=x.dtype),
    "ConcatV2": lambda x: apply(
        "TensorListConcatV2", split(x), -1, tf.zeros([0], "int64"), element_dtype=x.dtype
    ),
    "ConcatV2 of gaps": lambda x: apply(
        "TensorListConcatV2", set_one(x, [-1]), [-1], tf.constant([1, 2, 3], "int64"), element_dtype=x.dtype
    ),
    "Resize": lambda x: [stack(apply("TensorListResize", listed(x, [2]), size), x) for size in (0, 2, 6)],
    "ElementShape": lambda x: [
        apply("TensorListElementShape", items, shape_type=dtype)
        for items, dtype in [(split(x), "int32"), (reserved(x, [2], 1), "int64"), (pushed(x), "int32")]
    ],
}


def lists():
    for name, fn in LISTS.items():
        for dtype in KINDS if name in ("Stack", "PopBack", "zeros of the list's shape") else KINDS[:1]:
            yield Case(name, fn, data((4, 2), dtype))
    for index in "int32", "int64":
        operands = data((4, 2)), arg([2], index), array(3, "int32")
        yield Case("Reserve", lambda x, shape, size: stack(reserved(x, shape, size), x), *operands)


@each(arrays, lists)
def test_ops(group):
    check(group())


def test_invalid_operands():
    x = data((4, 2))
    invalid = {
        "array read beyond the end": lambda x: written(x).read(3),
        "array write beyond the end": lambda x: written(x).write(3, x[0]).stack(),
        "array write twice": lambda x: written(x).write(0, x[0]).stack(),
        "array of two shapes": lambda x: tf.TensorArray(x.dtype, 2).write(0, x).write(1, x[0]).stack(),
        "array split too short": lambda x: tf.TensorArray(x.dtype, 2).split(x, [1, 1]).concat(),
        "GetItem beyond the end": lambda x: item(listed(x), 4, x),
        "SetItem beyond the end": lambda x: stack(set_one(x, [2], 3), x),
        "SetItem of another shape": lambda x: stack(set_one(x, [3]), x),
        "PushBack when full": lambda x: stack(pushed(x, 1), x),
        "PopBack when empty": lambda x: apply("TensorListPopBack", listed(x[:0]), -1, element_dtype=x.dtype)[
            1
        ],
        "Stack of another length": lambda x: stack(listed(x), x, num_elements=3),
        "Stack of two shapes": lambda x: stack(split(x), x),
        "zeros of no shape": lambda x: item(reserved(x, -1, 3), 0, x),
    }
    check_invalid(Case(name, fn, x) for name, fn in invalid.items())


@pytest.mark.parametrize("functional", BOTH, ids=["array", "list"])
def test_each_run_starts_afresh(functional):
    def program():
        x = v1.placeholder("float32", [None, None])
        outputs = [filled_in_a_loop(x), unstacked(x).stack()]
        for shape in (4, 2), (1, 3), (4, 2):
            yield Run(outputs, {x: data(shape)})

    check_program(program, functional)
