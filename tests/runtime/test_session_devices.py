"""Device names, and handles between two logical CPU devices."""

import numpy as np
import pytest

import hilt
from hilt.errors import InvalidArgumentError, UnavailableError

CPU0, CPU1, CPU7 = (f"/job:localhost/replica:0/task:0/device:CPU:{i}" for i in (0, 1, 7))
VALUE = np.arange(6, dtype=np.float32)
SPELLINGS = {
    **dict.fromkeys(["cpu", "CPU", "cpu:0", "/cpu:0", "/device:CPU:0", CPU0], CPU0),
    **dict.fromkeys(["cpu:1", "Cpu:1", "/CPU:1", "device:CPU:1", "/device:cpu:1", CPU1], CPU1),
    "/job:localhost/cpu:1": CPU1,
    "cpu:7": CPU7,
}


@pytest.mark.parametrize(("name", "full"), SPELLINGS.items())
def test_device_spellings(graph, sess, name, full):
    assert sess.put(VALUE, device=name).device == full
    assert sess.put(VALUE).to(name).device == full
    with hilt.device(name):
        placed = hilt.constant(1) + 1
    assert sess.run(hilt.keep(placed)).device == full
    with hilt.Session(graph, device=name) as other:
        assert other.put(VALUE).device == full
        assert other.run(hilt.keep(hilt.constant(1) + 1)).device == full


@pytest.mark.parametrize("name", ["cpu:x", "cpu:-1", "cpu:0:0", "/job:/", "cpu:" + "9" * 30])
def test_malformed_device_names(graph, sess, name):
    with pytest.raises(InvalidArgumentError):
        hilt.Session(graph, device=name)
    with pytest.raises(InvalidArgumentError):
        sess.put(VALUE, device=name)


@pytest.mark.parametrize("kind", ["cuda", "wgpu", "gpu"])
def test_a_device_that_is_not_there(graph, sess, kind):
    name, handle = f"{kind}:99", sess.put(VALUE)
    with pytest.raises(UnavailableError, match=f"(?i){kind}"):
        hilt.Session(graph, device=name)
    with pytest.raises(UnavailableError):
        sess.put(VALUE, device=name)
    with pytest.raises(UnavailableError):
        handle.to(name)
    assert sess.stats().live_handles == 1


def test_list_devices(sess):
    assert (CPU0, "CPU") in [(device.name, device.device_type) for device in sess.list_devices()]
    assert CPU0 in [device.name for device in hilt.list_devices()]
    sess.put(VALUE, device="cpu:1")
    assert CPU1 in [device.name for device in sess.list_devices()]


def test_put_goes_straight_to_its_device(sess, traffic):
    with traffic(to_device=24):
        handle = sess.put(VALUE, device="cpu:1")
    with traffic(to_host=24):
        assert handle.numpy().tolist() == VALUE.tolist()


def test_to_moves_a_copy_and_leaves_the_original(sess, traffic):
    original = sess.put(VALUE)
    with traffic(between=24):
        moved = original.to("cpu:1")
    with traffic():
        assert moved.to("cpu:1").device == CPU1
    assert (original.device, moved.device, sess.stats().live_handles) == (CPU0, CPU1, 2)
    assert original.numpy().tolist() == VALUE.tolist()
    original.delete()
    assert moved.numpy().tolist() == VALUE.tolist()


def test_a_handle_op_is_placed_with_its_input(sess):
    with hilt.device("cpu:1"):
        value = hilt.constant(2) * 3
    handle = sess.run(hilt.get_session_handle(value))
    assert (handle.device, handle.resource_handle.device) == (CPU1, CPU1)
    assert handle.handle.endswith(f";{CPU1}")
    assert handle.eval() == 6


def test_an_edge_between_devices_is_counted(sess, traffic):
    x = hilt.placeholder(hilt.float32, [6])
    doubled = x + x
    with hilt.device("cpu:1"):
        y = -doubled
    handle = sess.put(VALUE)
    with traffic(between=24):
        kept = sess.run(hilt.keep(y), {x: handle})
    assert (kept.device, kept.numpy().tolist()) == (CPU1, [0, -2, -4, -6, -8, -10])


@pytest.mark.parametrize(("home", "moved"), [("cpu:1", 0), ("cpu:0", 24)])
def test_a_handle_fed_directly_moves_only_if_it_must(sess, traffic, home, moved):
    with hilt.device("cpu:1"):
        x = hilt.placeholder(hilt.float32, [6])
        total = hilt.reduce_sum(x)
    handle = sess.put(VALUE, device=home)
    with traffic(between=moved, to_host=4):
        assert sess.run(total, {x: handle}) == 15
    assert sess.stats().live_handles == 1


@pytest.mark.parametrize(("here", "there"), [(CPU0, CPU1), (CPU1, CPU0)], ids=["1_to_0", "0_to_1"])
def test_a_reader_moves_a_handle_from_another_device(sess, graph, here, there):
    near, far = sess.put(VALUE, device=here), sess.put(VALUE + 1, device=there)
    holder, tensor = hilt.get_session_tensor(near.handle, hilt.float32)
    assert sess.run(tensor, {holder: near.handle}).tolist() == [0, 1, 2, 3, 4, 5]
    assert sess.stats().bytes_between_devices == 0
    sizes = set()
    for turn in (1, 2, 3):
        result = sess.run(hilt.keep(tensor), {holder: far.handle})
        assert (result.device, result.numpy().tolist()) == (here, [1, 2, 3, 4, 5, 6])
        assert sess.stats().bytes_between_devices == 24 * turn
        sizes.add((len(graph.get_operations()), sess.stats().plans_built))
    assert len(sizes) == 1  # The mover is cached.
    del result
    assert (far.device, far.numpy().tolist()) == (there, [1, 2, 3, 4, 5, 6])
    assert sess.stats().live_handles == 2


@pytest.mark.parametrize("device", ["cpu:0", "cpu:1"])
def test_a_deleter_deletes_on_its_device_and_moves_nothing(sess, device):
    handle, bystander = sess.put(VALUE, device=device), sess.put(VALUE)
    holder, deleter = hilt.delete_session_tensor(handle.handle)
    sess.run(deleter, {holder: handle.handle})
    assert [record.handle for record in sess.live_handles()] == [bystander.handle]
    assert sess.stats().bytes_between_devices == 0
