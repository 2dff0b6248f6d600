"""Making handles, feeding them, and reading and deleting them through the graph."""

import numpy as np
import pytest

import hilt
import hilt.compat.v1 as tf
from hilt.errors import InvalidArgumentError

FORMS = {
    "handle": lambda handle: handle,
    "resource_handle": lambda handle: handle.resource_handle,
    "numpy_form": lambda handle: handle.to_numpy_array(),
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def fnv1a(name):
    code = 0xCBF29CE484222325
    for byte in name.encode():
        code = (code ^ byte) * 0x100000001B3 % 2**64
    return code


def altered(resource, **changes):
    names = ["device", "container", "name", "hash_code", "maybe_type_name", "dtypes_and_shapes"]
    return hilt.ResourceHandle(**{name: getattr(resource, name) for name in names} | changes)


@every_form
@pytest.mark.parametrize("how", ["keep", "op"])
def test_handles_stand_for_their_tensors(sess, form, how):
    a, b = hilt.constant(10), hilt.constant(5)
    c, d = a * b, a // b
    store = hilt.keep if how == "keep" else hilt.get_session_handle
    hc, hd = sess.run([store(c), store(d)])
    difference = c - d
    assert sess.run(c * c, {c: form(hc)}) == 2500
    assert sess.run(difference, {c: form(hc), d: form(hd)}) == 48
    assert sess.run(difference, {c: form(hd), d: form(hc)}) == -48


@pytest.mark.parametrize(
    "store",
    [
        lambda t: tf.get_session_handle(t),
        lambda t: tf.get_session_handle_v2(t),
        lambda t: tf.raw_ops.GetSessionHandle(value=t),
    ],
    ids=["default", "v2", "deprecated"],
)
def test_handles_in_tensorflow_1_spelling(store):
    with tf.Session(graph=tf.Graph()) as sess:
        a, b = tf.constant(10), tf.constant(5)
        c, d = tf.multiply(a, b), tf.div(a, b)
        hc, hd = sess.run([store(c), store(d)])
        assert sess.run(tf.multiply(c, c), feed_dict={c: hc}) == 2500
        assert sess.run(tf.subtract(c, d), feed_dict={c: hc, d: hd}) == 48
        assert sess.run(tf.subtract(c, d), feed_dict={c: hd, d: hc}) == -48

        holder, x = tf.get_session_tensor(hc.handle, tf.int32)
        assert sess.run(tf.multiply(x, 10), feed_dict={holder: hc.handle}) == 500
        holder, deleter = tf.delete_session_tensor(hc.handle)
        sess.run(deleter, feed_dict={holder: hc.get_raw_handle()})
        assert (sess.stats().live_handles, hd.eval()) == (1, 2)


def test_the_handle_op(sess):
    stored = hilt.get_session_handle(hilt.constant([1, 2]))
    assert (stored.op.type, stored.dtype) == ("GetSessionHandleV2", hilt.resource)
    assert stored.shape.as_list() == []
    first, second = sess.run(stored), sess.run(stored.name)
    assert type(first) is type(second) is hilt.TensorHandle
    assert first.handle != second.handle
    first.delete()
    assert second.eval().tolist() == [1, 2]


def test_the_deprecated_op_outputs_the_handle_string(sess):
    stored = tf.raw_ops.GetSessionHandle(value=hilt.constant([1, 2]))
    assert (stored.op.type, stored.dtype) == ("GetSessionHandle", hilt.string)
    handle, texts = sess.run([stored, hilt.stack([stored, stored])])
    assert type(handle) is hilt.TensorHandle
    assert handle.eval().tolist() == [1, 2]
    assert texts.tolist() == [handle.handle.encode()] * 2
    del handle
    assert sess.stats().live_handles == 0


def test_keep_adds_no_node_and_works_on_a_finalized_graph(sess, graph):
    x = hilt.placeholder(hilt.int32, [])
    y = hilt.negative(x, name="y")
    graph.finalize()
    got = sess.run({"kept": [hilt.keep(y), hilt.keep("y:0"), hilt.keep(x)], "plain": y}, {x: 3})
    assert [handle.eval() for handle in got["kept"]] == [-3, -3, 3]
    assert got["plain"] == -3
    assert got["kept"][0].to("cpu:1").numpy() == -3
    got["kept"][0].delete()
    assert len(graph.get_operations()) == 2


@every_form
def test_feeding_a_handle_copies_nothing(sess, traffic, form):
    x = hilt.placeholder(hilt.float32, [None])
    handle = sess.put(np.ones(4096, np.float32))
    with traffic():
        kept = sess.run(hilt.keep(hilt.identity(x)), {x: form(handle)})
    assert np.shares_memory(np.from_dlpack(handle, copy=False), np.from_dlpack(kept, copy=False))
    handle.delete()
    assert kept.numpy().sum() == 4096


@every_form
@pytest.mark.parametrize("target", ["int64", "float32", "string"])
def test_a_handle_needs_exactly_the_right_dtype(sess, form, target):
    x = hilt.placeholder(getattr(hilt, target))
    handle = sess.put(np.int32(1))
    with pytest.raises(InvalidArgumentError) as caught:
        sess.run(hilt.identity(x), {x: form(handle)})
    assert target in str(caught.value)
    assert "int32" in str(caught.value)
    assert handle.eval() == 1


def test_a_tensor_handle_carries_its_type(sess):
    handle = sess.put(np.int32(1))
    resource = handle.resource_handle
    assert (resource.container, resource.maybe_type_name) == ("TensorHandle", "TensorHandle")
    assert (resource.name, resource.device) == (handle.handle, handle.device)
    assert resource.hash_code == fnv1a("TensorHandle")
    assert hilt.decode_resource_handle(handle.to_numpy_array()) == resource


@pytest.mark.parametrize("encode", [False, True], ids=["resource_handle", "numpy_form"])
@pytest.mark.parametrize("route", ["direct", "reader", "deleter"])
def test_a_forged_type_hash_is_refused(sess, route, encode):
    handle = sess.put(np.int32(7))
    if route == "direct":
        holder = hilt.placeholder(hilt.int32)
        fetch = holder + 1
    elif route == "reader":
        holder, fetch = hilt.get_session_tensor(handle, hilt.int32)
    else:
        holder, fetch = hilt.delete_session_tensor(handle)

    def refusal(**changes):
        forged = altered(handle.resource_handle, **changes)
        with pytest.raises(InvalidArgumentError, match="TensorHandle") as caught:
            sess.run(fetch, {holder: hilt.encode_resource_handle(forged) if encode else forged})
        return str(caught.value)

    assert "Variable" in refusal(hash_code=fnv1a("Variable"), maybe_type_name="Variable")
    assert "type" in refusal(hash_code=fnv1a("TensorHandle") ^ 1)
    assert "type" in refusal(hash_code=0)
    assert handle.eval() == 7


def test_malformed_handle_bytes_are_refused(sess):
    x = hilt.placeholder(hilt.int32)
    handle = sess.put(np.int32(7))
    good = handle.to_numpy_array()
    for bad in (good[:5], good[:0], np.frombuffer(b"\xff" * 9, hilt.np_resource)):
        with pytest.raises(InvalidArgumentError):
            sess.run(x, {x: bad})
    assert sess.run(x, {x: good}) == 7


@pytest.mark.parametrize("text", ["", "op", "op;1", ";;", "op;x;cpu:0", "op;-1;cpu:0", "op;1;cpu:x"])
def test_malformed_handle_strings_are_refused(sess, graph, text):
    handle = sess.put(np.int32(7))
    holder, tensor = hilt.get_session_tensor(handle, hilt.int32)
    nodes = len(graph.get_operations())
    with pytest.raises(InvalidArgumentError):
        hilt.get_session_tensor(text, hilt.int32)
    with pytest.raises(InvalidArgumentError):
        hilt.delete_session_tensor(text)
    with pytest.raises(InvalidArgumentError):
        sess.run(tensor, {holder: text})
    assert len(graph.get_operations()) == nodes
    assert sess.run(tensor, {holder: handle}) == 7


@every_form
def test_stale_handles_say_why(sess, graph, form):
    x = hilt.placeholder(hilt.int32)
    fetch = hilt.keep(x)
    deleted = sess.run(fetch, {x: 1})
    stale = form(deleted)
    deleted.delete()
    ours = sess.run(fetch, {x: 2})
    with pytest.raises(InvalidArgumentError, match="deleted"):
        sess.run(x, {x: stale})
    with hilt.Session(graph) as other:
        theirs = other.run(fetch, {x: 3})
        with pytest.raises(InvalidArgumentError, match="another session"):
            sess.run(x, {x: form(theirs)})
        assert other.run(x, {x: form(theirs)}) == 3
    assert sess.run(x, {x: form(ours)}) == 2


def test_readers_and_deleters_refuse_stale_handles(sess, graph):
    deleted = sess.put(np.int32(1))
    text = deleted.handle
    holder, tensor = hilt.get_session_tensor(text, hilt.int32)
    delete_holder, deleter = hilt.delete_session_tensor(text)
    deleted.delete()
    with pytest.raises(InvalidArgumentError, match="deleted"):
        sess.run(tensor, {holder: text})
    with hilt.Session(graph) as other:
        theirs = other.put(np.int32(2))
        with pytest.raises(InvalidArgumentError, match="another session"):
            sess.run(tensor, {holder: theirs.handle})
        with pytest.raises(InvalidArgumentError, match="another session"):
            sess.run(deleter, {delete_holder: theirs.handle})
        assert theirs.eval() == 2


@pytest.mark.parametrize(
    "form",
    [*FORMS.values(), lambda h: h.handle, lambda h: h.handle.encode()],
    ids=[*FORMS, "string", "bytes"],
)
def test_readers_and_deleters_take_every_form(sess, form):
    handle = sess.put(np.array([1, 2], np.int32))
    holder, tensor = hilt.get_session_tensor(handle.handle, hilt.int32)
    assert tensor.dtype == hilt.int32
    assert sess.run(tensor * 10, {holder: form(handle)}).tolist() == [10, 20]
    holder, deleter = hilt.delete_session_tensor(handle.handle)
    assert sess.run(deleter, {holder: form(handle)}) is None
    assert sess.stats().live_handles == 0
    with pytest.raises(InvalidArgumentError, match="deleted"):
        handle.eval()


def test_a_reader_of_a_string_tensor_reads_the_stored_strings(sess):
    handle = sess.run(hilt.keep(hilt.constant([b"a", b"bc"])))
    holder, tensor = hilt.get_session_tensor(handle, hilt.string)
    assert sess.run(tensor, {holder: handle}).tolist() == [b"a", b"bc"]


def test_a_reader_checks_the_dtype(sess):
    handle = sess.put(np.int32(1))
    holder, tensor = hilt.get_session_tensor(handle.handle, hilt.float32)
    with pytest.raises(InvalidArgumentError) as caught:
        sess.run(tensor, {holder: handle.handle})
    assert "float32" in str(caught.value)
    assert "int32" in str(caught.value)


def test_one_reader_serves_tensors_of_any_shape(sess):
    holder, tensor = hilt.get_session_tensor(sess.put(np.int32(0)), hilt.int32)
    y = tensor + 1
    for value, expected in [(1, 2), ([[1], [2]], [[2], [3]]), ([], []), ([5], [6])]:
        assert sess.run(y, {holder: sess.put(np.array(value, np.int32)).handle}).tolist() == expected


def test_a_loop_through_a_reader_holds_one_tensor(sess):
    handle = sess.run(hilt.get_session_handle(hilt.constant(0)))
    holder, tensor = hilt.get_session_tensor(handle.handle, hilt.int32)
    step = hilt.get_session_handle(tensor + 1)
    for _ in range(100):
        handle = sess.run(step, {holder: handle.handle})
        assert sess.stats().live_handles == 1
    assert handle.eval() == 100


def test_each_reader_and_deleter_has_its_own_placeholder(sess):
    first, second = sess.put(np.int32(7)), sess.put(np.int32(2))
    (a_holder, a), (b_holder, b) = (hilt.get_session_tensor(h.handle, hilt.int32) for h in (first, second))
    assert sess.run(a - b, {a_holder: first.handle, b_holder: np.array(second.handle)}) == 5
    deleters = dict(hilt.delete_session_tensor(h) for h in (first, second))
    sess.run(list(deleters.values()), dict(zip(deleters, [first, second], strict=True)))
    assert sess.stats().live_handles == 0


@pytest.mark.parametrize("name", ["store", "scope/store", "a;b", "a;1;cpu:1"])
def test_the_handle_string_is_parsed_from_the_right(sess, name):
    handle = sess.run(hilt.get_session_handle(hilt.constant(4), name=name))
    op, number, device = handle.handle.rsplit(";", 2)
    assert (op, number.isdigit(), device) == (name, True, "/job:localhost/replica:0/task:0/device:CPU:0")
    holder, tensor = hilt.get_session_tensor(handle.handle, hilt.int32)
    assert sess.run(tensor, {holder: handle.handle.encode().decode()}) == 4


def test_a_handle_through_identity(sess):
    handle = sess.run(hilt.identity(hilt.identity(hilt.get_session_handle(hilt.constant([1, 2])))))
    assert (handle.eval().tolist(), sess.stats().live_handles) == ([1, 2], 1)
    del handle
    assert sess.stats().live_handles == 0


def test_a_handle_fetched_twice_survives_dropping_one(sess):
    stored = hilt.get_session_handle(hilt.constant(3))
    first, second = sess.run([stored, hilt.identity(stored)])
    assert first.handle == second.handle
    del first
    assert second.eval() == 3
    del second
    assert sess.stats().live_handles == 0


@pytest.mark.parametrize("made", ["outside", "inside"])
def test_a_handle_through_cond(sess, made):
    x = hilt.placeholder(hilt.int32, [])
    if made == "outside":
        a, b = hilt.get_session_handle(x * 2), hilt.get_session_handle(-x)
        chosen = hilt.cond(x > 0, lambda: a, lambda: b)
    else:
        chosen = hilt.cond(x > 0, lambda: hilt.get_session_handle(x * 2), lambda: hilt.get_session_handle(-x))
    for value, expected in [(4, 8), (-3, 3)]:
        handle = sess.run(chosen, {x: value})
        assert (handle.eval(), sess.stats().live_handles) == (expected, 1)


@every_form
def test_a_resource_placeholder_takes_the_handle_itself(sess, form):
    holder, x = hilt.placeholder(hilt.resource, []), hilt.placeholder(hilt.int32)
    handle = sess.put(np.array([1, 2], np.int32))
    passed = sess.run(hilt.identity(holder), {holder: form(handle)})
    assert isinstance(passed, hilt.TensorHandle | hilt.ResourceHandle)
    assert sess.run(x, {x: passed}).tolist() == [1, 2]
    del passed
    assert handle.eval().tolist() == [1, 2]


def test_any_other_resource_is_fetched_as_a_resource_handle(sess):
    holder = hilt.placeholder(hilt.resource, [])
    resource = hilt.ResourceHandle(name="v", hash_code=fnv1a("Variable"), dtypes_and_shapes=[(1, (2, -1))])
    for feed in (resource, hilt.encode_resource_handle(resource)):
        assert sess.run(hilt.identity(holder), {holder: feed}) == resource


def test_a_handle_that_is_not_fetched_is_not_stored(sess):
    stored = hilt.get_session_handle(hilt.constant(1))
    with hilt.control_dependencies([stored]):
        after = hilt.constant(2) + 1
    assert sess.run([stored.op, after]) == [None, 3]
    assert sess.stats().live_handles == 0


def test_a_failed_run_stores_nothing(sess):
    i = hilt.placeholder(hilt.int32, [])
    stored = [hilt.get_session_handle(i + 1), tf.raw_ops.GetSessionHandle(value=i + 2)]
    with hilt.control_dependencies(stored):
        failing = hilt.gather([5, 6], i)
    fetches = [*stored, hilt.keep(i + 3), hilt.keep(failing)]
    with pytest.raises(InvalidArgumentError):
        sess.run(fetches, {i: 2})
    assert (sess.stats().live_handles, sess.stats().live_handle_bytes) == (0, 0)
    assert [handle.eval() for handle in sess.run(fetches, {i: 1})] == [2, 3, 4, 6]
