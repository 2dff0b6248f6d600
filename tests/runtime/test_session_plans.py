"""Pruning, folding and the plan cache, as far as a user can see them."""

import numpy as np
import pytest

import hilt
from hilt.errors import InvalidArgumentError

CACHED_SIGNATURES = 128


def test_only_what_the_fetches_need_runs(sess):
    x, unfed = hilt.placeholder(hilt.int32, []), hilt.placeholder(hilt.int32, [])
    failing = hilt.gather([1, 2], x)
    hilt.add(failing, unfed)
    assert sess.run(x + 1, {x: 9}) == 10


def test_a_feed_cuts_off_what_is_above_it(sess):
    x = hilt.placeholder(hilt.int32, [])
    inner = hilt.gather([1, 2], x)
    y = inner * 2
    assert sess.run(y, {inner: 5}) == 10
    assert sess.run([y, inner], {inner: 5, x: 9}) == [10, 5]
    assert sess.run(y, {x: 1}) == 4


def test_a_feed_that_nothing_needs_is_allowed(sess):
    x = hilt.placeholder(hilt.int32, [])
    assert sess.run(hilt.constant(1), {x: 2}) == 1


def test_one_output_of_an_op_can_be_fed(sess):
    first, second = hilt.split(hilt.constant([1, 2, 3, 4]), 2)
    assert sess.run(first + second, {first: [10, 20]}).tolist() == [13, 24]


def test_control_dependencies_are_not_pruned(sess):
    i = hilt.placeholder(hilt.int32, [])
    with hilt.control_dependencies([hilt.gather([1, 2], i)]):
        y = hilt.constant(3) + 4
    assert sess.run(y, {i: 0}) == 7
    with pytest.raises(InvalidArgumentError):
        sess.run(y, {i: 2})


def test_folding_hides_no_tensor(sess):
    a = hilt.constant(2)
    b = a * 3
    c = b + 4
    for _ in range(2):
        assert sess.run(c) == 10
        assert sess.run(c, {a: 5}) == 19
        assert sess.run(c, {a: 6}) == 22
        assert sess.run([a, c], {b: 1}) == [2, 5]
        assert sess.run([a, b, c]) == [2, 6, 10]


def test_equal_constants_are_fed_separately(sess):
    a, b = hilt.constant(1), hilt.constant(1)
    assert sess.run((a + 1) * (b + 1), {a: 9}) == 20


def test_a_constant_that_an_op_reads_as_a_parameter_can_be_fed(sess):
    x = hilt.placeholder(hilt.float32, [1, 2])
    weights, power = hilt.constant([[1.0], [1.0]]), hilt.constant(2.0)
    y = hilt.matmul(x, weights) ** power
    assert sess.run(y, {x: [[1, 2]]}).tolist() == [[9]]
    assert sess.run(y, {x: [[1, 2]], weights: [[2], [1]], power: 1}).tolist() == [[pytest.approx(4)]]


def test_fusion_hides_no_tensor(sess):
    x = hilt.placeholder(hilt.float32, [None])
    a = x * 2
    b = a - 3
    c = hilt.nn.relu(b) + a
    assert sess.run(c, {x: [1, 4]}).tolist() == [2, 13]
    assert [r.tolist() for r in sess.run([a, b, c], {x: [1, 4]})] == [[2, 8], [-1, 5], [2, 13]]
    assert sess.run(c, {x: [1, 4], b: [10, -10]}).tolist() == [12, 8]


def test_random_ops_are_neither_folded_nor_merged(sess):
    a, b = hilt.random.uniform([32]) + 1, hilt.random.uniform([32]) + 1
    draws = [*sess.run([a, b]), *sess.run([a, b])]
    assert len({draw.tobytes() for draw in draws}) == 4


def test_a_random_op_is_drawn_once_per_run(sess):
    noise = hilt.random.normal([32])
    drawn, doubled, negated = sess.run([noise, noise * 2, -noise])
    assert doubled.tolist() == (drawn * 2).tolist()
    assert negated.tolist() == (-drawn).tolist()


def test_a_failing_constant_fails_each_run_that_needs_it(sess):
    table = hilt.constant([1, 2])
    failing = hilt.gather(table, hilt.constant(2) + 3)
    for _ in range(2):
        with pytest.raises(InvalidArgumentError):
            sess.run(failing)
        assert sess.run(table).tolist() == [1, 2]


def test_one_plan_serves_every_size_and_form_of_feed(sess):
    x = hilt.placeholder(hilt.float32, [None, None])
    y = hilt.reduce_sum(x * 2) + hilt.cast(hilt.shape(x)[0], hilt.float32)
    for rows, columns in [(1, 1), (3, 2), (0, 4), (200, 70), (3, 2), (2, 3)]:
        value = np.ones((rows, columns), np.float32)
        for feed in (value, value.astype(np.int8), sess.put(value)):
            assert sess.run(y, {x: feed}) == 2 * rows * columns + rows
    assert sess.stats().plans_built == 1


def test_a_feed_of_unknown_rank_may_change_rank(sess):
    x = hilt.placeholder(hilt.int32)
    fetches = [hilt.rank(x), hilt.reduce_sum(x)]
    for value, expected in [(3, [0, 3]), ([[1, 2]], [2, 3]), ([4], [1, 4]), (5, [0, 5])]:
        assert sess.run(fetches, {x: value}) == expected


def test_sizes_that_depend_on_fed_values(sess):
    n = hilt.placeholder(hilt.int32, [])
    y = hilt.range(n) * 2
    assert [sess.run(y, {n: i}).tolist() for i in (2, 0, 3, 2)] == [[0, 2], [], [0, 2, 4], [0, 2]]
    assert sess.stats().plans_built == 1


def test_a_growing_state_builds_one_plan(sess):
    state, row = hilt.placeholder(hilt.int32, [None, 2]), hilt.placeholder(hilt.int32, [1, 2])
    grown = hilt.concat([state, row], 0)
    value = np.zeros((0, 2), np.int32)
    for i in range(200):
        value = sess.run(hilt.keep(grown), {state: value, row: [[i, -i]]})
    assert (sess.stats().plans_built, sess.stats().live_handles) == (1, 1)
    assert value.numpy().tolist() == [[i, -i] for i in range(200)]


def test_plans_are_reused(sess):
    x = hilt.placeholder(hilt.int32, [])
    sums = [x + i for i in range(20)]
    for value in range(3):
        assert [sess.run([y], {x: value})[0] for y in sums] == list(range(value, value + 20))
        assert sess.stats().plans_built == 20


def test_the_plan_cache_is_bounded(sess):
    x = hilt.placeholder(hilt.int32, [])
    sums = [x + i for i in range(300)]
    call = sess.make_callable(sums[0], [x])
    assert call(7) == 7
    for _ in range(2):
        before = sess.stats().plans_built
        assert [sess.run(y, {x: 0}) for y in sums] == list(range(300))
        assert sess.stats().plans_built - before >= 300 - CACHED_SIGNATURES - 1
    assert call(8) == 8


@pytest.mark.parametrize("fed", [True, False], ids=["fed", "constant"])
def test_a_chain_of_20000_nodes(sess, fed):
    one = hilt.constant(1.0)
    x = y = hilt.constant([0.0, 1.0])
    for _ in range(20_000):
        y = y + one
    assert sess.run(y, {x: [0, 1]} if fed else None).tolist() == [20_000, 20_001]


def test_a_shared_input_is_computed_once(sess):
    x = y = hilt.placeholder(hilt.float64, [2])
    for _ in range(100):  # 2**100 paths lead from the result to `x`.
        y = y + y
    assert sess.run(y, {x: [1, -1]}).tolist() == [2.0**100, -(2.0**100)]


@pytest.mark.parametrize("columns", [2, 8, 32])
def test_a_size_may_come_from_a_small_product(sess, columns):
    x = hilt.placeholder(hilt.float32, [2, 4])
    rows = hilt.cast(hilt.reduce_max(x @ np.full((4, columns), 0.3, np.float32)), hilt.int32)
    assert sess.run(x[:rows], {x: np.ones((2, 4))}).tolist() == [[1, 1, 1, 1]]
