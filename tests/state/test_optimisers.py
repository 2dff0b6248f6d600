"""The optimisers of `compat.v1.train`, against TensorFlow's."""

import functools

import numpy as np
import pytest
from parity import REAL, assert_same, transcript, variable

import hilt
from hilt.compat import v1

OPTIMISERS = {
    "descent": lambda train: train.GradientDescentOptimizer(0.125),
    "momentum": lambda train: train.MomentumOptimizer(0.05, 0.9),
    "nesterov": lambda train: train.MomentumOptimizer(0.05, 0.9, use_nesterov=True),
    "adam": lambda train: train.AdamOptimizer(),
    "tuned adam": lambda train: train.AdamOptimizer(lambda: 0.1, 0.5, 0.75, 0.01),
}
RTOL = {"float32": 1e-5, "float64": 1e-12}
STEPS = 6


def model(tf, dtype):
    """Weights whose gradients depend on each other, one that is unused, a step count, and the loss."""
    a, b, unused = (variable(tf, np.array(value, dtype)) for value in ([1, -2], 0.5, 3))
    count = variable(tf, np.int64(0), trainable=False)
    return [a, b, unused], count, lambda: tf.reduce_sum(tf.square(a * b - 2)) + b * b * b / 8


def in_a_graph(name, dtype, tf, sess):
    weights, count, loss = model(tf, dtype)
    optimiser = OPTIMISERS[name](tf.train)
    step = optimiser.minimize(loss(), count)
    sess.run(tf.global_variables_initializer())
    for _ in range(STEPS):
        sess.run(step)
        yield sess.run([*weights, count])
    yield {slot.name: sess.run(slot) for slot in optimiser.variables()}
    yield [optimiser.get_slot(weights[0], slot) is None for slot in ("momentum", "m", "v")]
    yield len(tf.trainable_variables())


@functools.cache
def expected(name, dtype):
    return transcript(functools.partial(in_a_graph, name, dtype), REAL)


each_optimiser = pytest.mark.parametrize("name", OPTIMISERS)
each_dtype = pytest.mark.parametrize("dtype", RTOL)


@each_optimiser
@each_dtype
def test_in_a_graph(name, dtype):
    assert_same(
        transcript(functools.partial(in_a_graph, name, dtype), v1), expected(name, dtype), RTOL[dtype]
    )


@each_optimiser
@each_dtype
@pytest.mark.parametrize("wrap", [lambda f: f, hilt.function], ids=["eager", "function"])
def test_outside_a_graph(name, dtype, wrap):
    (weights, count, loss), optimiser = model(v1, dtype), OPTIMISERS[name](v1.train)

    @wrap
    def step():
        optimiser.minimize(loss, count, weights)

    for values in expected(name, dtype)[:STEPS]:
        step()
        assert_same([each.numpy() for each in [*weights, count]], values, RTOL[dtype])


def test_gradients_can_be_changed_before_they_are_applied(sess):
    v, rate = v1.Variable([3.0, -0.25]), v1.placeholder(v1.float32, [])
    optimiser = v1.train.GradientDescentOptimizer(rate)
    pairs = optimiser.compute_gradients(v1.reduce_sum(v * v))
    step = optimiser.apply_gradients((v1.clip_by_value(gradient, -1, 1), own) for gradient, own in pairs)
    sess.run(v.initializer)
    sess.run(step, {rate: 2})
    assert sess.run(v).tolist() == [1, 0.75]


def test_a_loss_that_depends_on_no_variable_is_refused(sess):
    optimiser, loss = v1.train.AdamOptimizer(), v1.constant(1.0)
    with pytest.raises(ValueError, match="no variables"):
        optimiser.minimize(loss)
    v1.Variable(1.0)
    with pytest.raises(ValueError, match="no variable has a gradient"):
        optimiser.minimize(loss)


def test_an_eager_global_step_counts_eager_steps():
    w, count = hilt.Variable(1.0), v1.train.get_or_create_global_step()
    v1.train.GradientDescentOptimizer(0.25).minimize(lambda: w * w, count, [w])
    assert w.numpy() == 0.5
    assert count.numpy() == 1


@pytest.mark.parametrize("optimiser", [v1.train.MomentumOptimizer(0.1, 0.9), v1.train.AdamOptimizer()])
def test_a_gradient_of_the_wrong_shape_is_refused(optimiser):
    w = hilt.Variable([1.0, 2.0])
    with pytest.raises(hilt.errors.InvalidArgumentError):
        optimiser.apply_gradients([(hilt.constant([1.0]), w)])
    assert w.numpy().tolist() == [1, 2]
