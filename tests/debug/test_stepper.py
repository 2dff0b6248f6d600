import itertools

import numpy as np
import pytest
from faults import OUTPUTS

import hilt
from assets import fetch
from hilt.debug import Stepper
from hilt.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError


@pytest.fixture
def diamond(sess):
    x = hilt.placeholder(hilt.float32, [2], name="x")
    a = hilt.multiply(x, 2, name="a")
    with Stepper(
        sess, hilt.add(hilt.square(a, name="b"), hilt.negative(x, name="c"), name="d"), {x: [1, 2]}
    ) as own:
        yield own


def test_a_chain_runs_each_op_once_and_stays_on_its_device(sess):
    chain = [hilt.placeholder(hilt.float32, [100])]
    for _ in range(200):
        chain.append(chain[-1] + chain[0])
    with Stepper(sess, chain[-1], {chain[0]: np.arange(100)}) as stepper:
        for before, tensor in itertools.pairwise(chain[1:]):
            earlier, handle = stepper.advance(before), stepper.advance(tensor)
            assert stepper.last_feed_types() == {chain[0].name: "client", before.name: "handle"}
            assert stepper.advance(before).handle == earlier.handle
        stats = sess.stats()
        assert (stats.live_handles, stats.bytes_to_device, stats.bytes_to_host) == (201, 400, 0)
        assert (stats.bytes_between_devices, stepper.step()) == (0, None)
        np.testing.assert_array_equal(handle.numpy(), np.arange(100) * 201)
    assert sess.stats().live_handles == 0
    with pytest.raises(RuntimeError, match="closed"):
        stepper.step()


def test_steps_follow_the_sorted_nodes(diamond):
    names = diamond.sorted_nodes()
    assert [name for name in names if len(name) == 1] == list("xabcd")
    assert list(iter(diamond.step, None)) == names[1:]


def test_an_override_invalidates_only_what_depends_on_it(diamond):
    assert diamond.cont("d:0").tolist() == [3, 14]
    diamond.override_tensor("a:0", [10, 20])
    assert {"b:0", "c:0", "d:0"} & set(diamond.handle_names()) == {"c:0"}
    assert diamond.cont("d:0").tolist() == [99, 398]
    assert diamond.last_feed_types() == {"a:0": "override", "c:0": "handle"}
    diamond.remove_override("a:0")
    assert diamond.cont("d:0").tolist() == [3, 14]
    assert diamond.last_feed_types() == {"a:0": "handle", "c:0": "handle"}
    diamond.override_tensor("x:0", [0, 0])
    assert diamond.cont("d:0").tolist() == [0, 0]
    assert diamond.finalize().tolist() == [3, 14]


def test_writing_to_a_value_changes_no_later_step(diamond):
    diamond.cont("a:0")[:] = 0
    assert diamond.cont("b:0").tolist() == [4, 16]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda stepper: stepper.cont("e:0"), "no tensor"),
        (lambda stepper: stepper.cont(hilt.constant(1)), "do not need"),
        (lambda stepper: stepper.override_tensor("a:0", [1, 2, 3]), r"\[2\].*\[3\]"),
        (lambda stepper: stepper.remove_override("a:0"), "not overridden"),
    ],
)
def test_misuse_is_named_and_harmless(diamond, misuse, message):
    with pytest.raises(InvalidArgumentError, match=message):
        misuse(diamond)
    assert diamond.cont("d:0").tolist() == [3, 14]


def test_it_steps_into_a_branch_and_over_a_loop(sess):
    x = hilt.placeholder(hilt.float32, [])
    chosen = hilt.cond(x > 0, lambda: hilt.square(x, name="yes"), lambda: hilt.negative(x, name="no"))
    (y,) = hilt.while_loop(lambda v: v < 100, lambda v: [v * 2], [chosen])
    with Stepper(sess, y, {x: 3}) as stepper:
        yes, no = (
            next(name for name in stepper.sorted_nodes() if name.endswith(end)) for end in ("yes", "no")
        )
        steps = list(iter(stepper.step, None))
        assert (yes in steps, no in steps, steps.count(y.op.name), stepper.cont(y)) == (True, False, 1, 144)
        with pytest.raises(InvalidArgumentError, match="not taken"):
            stepper.cont(f"{no}:0")
        stepper.override_tensor(x, -7)
        assert (stepper.cont(f"{no}:0"), stepper.cont(y)) == (7, 112)


def test_variables_are_tracked_restored_and_updated_once(sess):
    v, untouched = hilt.Variable(1.0, name="v"), hilt.Variable(5.0)
    sess.run([v.initializer, untouched.initializer])
    delta = hilt.identity(untouched * 2)
    with hilt.control_dependencies([v.assign_add(delta)]):
        y = v.read_value() + 0.5
    with Stepper(sess, y) as stepper:
        assert stepper.dirty_variables() == set()
        assert (stepper.cont(y), stepper.cont(y), sess.run(v)) == (11.5, 11.5, 11)
        assert stepper.dirty_variables() == {v.name}
        stepper.restore_variable_values()
        assert (sess.run(v), stepper.dirty_variables()) == (1, set())
        stepper.override_tensor(delta, 100)
        assert stepper.cont(y) == 101.5
        stepper.override_tensor(delta, 200)
        assert stepper.cont(y) == 201.5
        assert stepper.finalize() == 11.5
    assert sess.run(v) == 11


@pytest.mark.parametrize("steps", range(6))
def test_a_queue_gives_up_one_element(sess, steps):
    queue = hilt.FIFOQueue(5, hilt.float32, [[]])
    sess.run(queue.enqueue_many([[1.0, 2, 3]]))
    y = hilt.square(queue.dequeue() + 1)
    with Stepper(sess, y) as stepper:
        for _ in range(steps):
            stepper.step()
        stepper.override_tensor(y.op.inputs[0], 9)
        assert (stepper.cont(y), stepper.finalize()) == (81, 4)
    assert sess.run(queue.size()) == 2


def test_an_override_that_has_entered_a_queue_cannot_be_finalized(sess):
    queue, x = hilt.FIFOQueue(5, hilt.float32), hilt.constant(1.0)
    with Stepper(sess, enqueue := queue.enqueue([x])) as stepper:
        stepper.override_tensor(x, 2)
        assert stepper.cont(enqueue) is None
        with pytest.raises(FailedPreconditionError, match="cannot be taken back"):
            stepper.finalize()


def test_a_failed_step_can_be_mended(sess):
    queue = hilt.FIFOQueue(1, hilt.float32, [[]])
    sess.run(queue.close())
    taken = queue.dequeue()
    with Stepper(sess, y := taken + 1) as stepper:
        with pytest.raises(OutOfRangeError):
            stepper.cont(y)
        stepper.override_tensor(taken, 2)
        assert stepper.cont(y) == 3


def test_a_draw_is_made_once(sess):
    drawn = hilt.random.normal([4])
    with Stepper(sess, y := drawn * 2) as stepper:
        seen = stepper.cont(drawn)
        np.testing.assert_array_equal([stepper.cont(y), stepper.finalize()], [seen * 2] * 2)


@pytest.mark.parametrize("name", ["silero_vad", "silero_vad_6_2"])
def test_stepping_a_model_leaves_its_plans_and_its_bits(device, name, speech):
    with hilt.Session(hilt.load(fetch(name)), device=device) as sess:
        before = sess.run(OUTPUTS, speech)
        with Stepper(sess, OUTPUTS, speech) as stepper:
            np.testing.assert_allclose(stepper.cont("stateN"), before[1], rtol=1e-4, atol=1e-4)
            assert all(map(np.array_equal, stepper.finalize(), before))
        plans = sess.stats().plans_built
        assert all(map(np.array_equal, sess.run(OUTPUTS, speech), before))
        assert (sess.stats().plans_built, sess.stats().live_handles) == (plans, 0)


def test_an_override_that_steers_a_dequeue_cannot_be_finalized(sess):
    queue, choice = hilt.FIFOQueue(5, hilt.float32, [[]]), hilt.placeholder(hilt.bool, [])
    sess.run(queue.enqueue_many([[1.0, 2]]))
    y = hilt.cond(choice, queue.dequeue, lambda: queue.dequeue() * 10)
    with Stepper(sess, y, {choice: True}) as stepper:
        stepper.override_tensor(choice, False)
        assert stepper.cont(y) == 10
        with pytest.raises(FailedPreconditionError, match="cannot be taken back"):
            stepper.finalize()


def test_a_variable_is_read_and_overridden_by_its_name(sess):
    a = hilt.Variable(12.0, name="a")
    sess.run(a.initializer)
    total, update = a + 5, a.assign_add(1)
    with Stepper(sess, [total, update]) as stepper:
        stepper.override_tensor("a:0", 1)
        assert stepper.cont(total) == 6
        stepper.remove_override(a)
        assert [stepper.cont(own) for own in (total, a, update, "a:0")] == [17, 12, 13, 13]
