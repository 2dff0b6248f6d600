"""Workloads of eager code, queues and variables."""

import importlib
import itertools
from functools import partial
from typing import Any

import numpy as np

import engines
from race import Array, Contender, Loop, Workload

LAYERS, BATCH, RATE = (784, 256, 10), 64, 0.01


def eager() -> Workload:
    """Eager `x + x` on 4 floats."""
    peers: dict[str, Contender] = {
        "numpy": partial(_doubling, "numpy", "array"),
        "JAX": partial(_doubling, "jax.numpy", "array"),
        "TensorFlow": partial(_doubling, "tensorflow", "constant"),
    }
    return Workload(0.4, peers, {"Hilt": partial(_doubling, "hilt", "constant")})


def queue() -> Workload:
    """A run that enqueues 4 fed floats, then a run that dequeues them."""
    peers: dict[str, Contender] = {"TensorFlow": partial(_queue, engines.TENSORFLOW_V1)}
    return Workload(50, peers, {"Hilt compat.v1": partial(_queue, engines.HILT_V1)})


def sgd() -> Workload:
    """A compiled step of gradient descent on a 784-256-10 network, with a batch of 64."""
    peers: dict[str, Contender] = {"JAX": _jax_sgd, "TensorFlow": partial(_taped_sgd, "tensorflow")}
    return Workload(1.5, peers, {"Hilt function": partial(_taped_sgd, "hilt")})


def _doubling(module: str, constructor: str) -> Loop:
    x = getattr(importlib.import_module(module), constructor)(np.arange(4, dtype=np.float32))

    def loop(steps: int) -> Array:
        for _ in range(steps):
            result = x + x
        return np.asarray(result)

    return loop


def _queue(module: str) -> Loop:
    tf = engines.v1(module)
    x, line = tf.placeholder(tf.float32, [4]), tf.FIFOQueue(8, tf.float32, [[4]])
    put, take, feeds = line.enqueue(x), line.dequeue(), {x: np.arange(4, dtype=np.float32)}
    run = tf.Session().run

    def loop(steps: int) -> Array:
        for _ in range(steps):
            run(put, feeds)
            result = run(take)
        return np.asarray(result)

    return loop


def _network() -> tuple[list[Array], Array, Array]:
    """The first weights and biases, a batch, and its labels as distributions."""
    random = np.random.default_rng(0)
    weights = []
    for inputs, outputs in itertools.pairwise(LAYERS):
        matrix = random.standard_normal((inputs, outputs), np.float32) * inputs**-0.5
        weights += [matrix, np.zeros(outputs, np.float32)]
    labels = np.eye(LAYERS[-1], dtype=np.float32)[random.integers(LAYERS[-1], size=BATCH)]
    return weights, random.standard_normal((BATCH, LAYERS[0]), np.float32), labels


def _taped_sgd(module: str) -> Loop:
    tf = importlib.import_module(module)
    initial, *batch = _network()
    variables, (images, labels) = [tf.Variable(value) for value in initial], map(tf.constant, batch)

    def train(x: Any, y: Any) -> Any:
        w1, b1, w2, b2 = variables
        with tf.GradientTape() as tape:
            logits = tf.nn.relu(x @ w1 + b1) @ w2 + b2
            loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(y, logits))
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(RATE * gradient)
        return loss

    step = tf.function(train)

    def loop(steps: int) -> Array:
        for variable, value in zip(variables, initial, strict=True):
            variable.assign(value)
        for _ in range(steps):
            loss = step(images, labels)
        return np.asarray(loss)

    return loop


def _jax_sgd() -> Loop:
    jax = engines.jax()
    initial, *batch = _network()
    images, labels = map(jax.device_put, batch)

    def loss_of(weights: list[Any], x: Any, y: Any) -> Any:
        w1, b1, w2, b2 = weights
        return -(jax.nn.log_softmax(jax.nn.relu(x @ w1 + b1) @ w2 + b2) * y).sum(-1).mean()

    def train(weights: list[Any], x: Any, y: Any) -> tuple[list[Any], Any]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
        return [w - RATE * gradient for w, gradient in zip(weights, gradients, strict=True)], loss

    # Donating the weights lets JAX update them in place too.
    step = jax.jit(train, donate_argnums=0)

    def loop(steps: int) -> Array:
        weights = [jax.numpy.array(value) for value in initial]
        for _ in range(steps):
            weights, loss = step(weights, images, labels)
        return np.asarray(loss)

    return loop
