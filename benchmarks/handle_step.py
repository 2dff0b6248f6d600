"""The workload whose state is fed and fetched by handle, and read only after the last step."""

from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np

import engines
from race import Array, Contender, Loop, Workload

INITIAL = np.arange(4, dtype=np.float32)


def handle_step() -> Workload:
    """`x + 1` on 4 floats, fed and fetched by handle."""
    model = engines.onnx_model("y = Add(x, one)", {"x": INITIAL.shape}, {"one": np.ones((), np.float32)})
    peers: dict[str, Contender] = {
        "JAX": _jax,
        "onnxruntime, OrtValue": partial(_onnxruntime, model),
        "onnxruntime, bound buffers": partial(_onnxruntime_bound, model),
        "TensorFlow": partial(_v1, engines.TENSORFLOW_V1),
    }
    hilt: dict[str, Contender] = {
        "Hilt keep": partial(hilt_loop, "keep"),
        "Hilt get_session_handle": partial(hilt_loop, "get_session_handle"),
        "Hilt compat.v1, get_session_handle": partial(_v1, engines.HILT_V1),
    }
    return Workload(2, peers, hilt, checked_steps=25)


def hilt_loop(spelling: str) -> Loop:
    """Step by handle, asking for it with the function of `hilt` that `spelling` names."""
    import hilt

    with hilt.Graph().as_default() as graph:
        x = hilt.placeholder(hilt.float32, INITIAL.shape)
        fetch = getattr(hilt, spelling)(x + 1)
    return _session_loop(hilt.Session(graph), x, fetch)


def _v1(module: str) -> Loop:
    tf = engines.v1(module)
    x = tf.placeholder(tf.float32, INITIAL.shape)
    return _session_loop(tf.Session(), x, tf.get_session_handle(x + 1))


def _session_loop(session: Any, x: Any, fetch: Any) -> Loop:
    run = session.run

    def loop(steps: int) -> Array:
        state: Any = INITIAL
        for _ in range(steps):
            state = run(fetch, {x: state})
        return np.asarray(state.eval())

    return loop


def _jax() -> Loop:
    jax = engines.jax()
    step, initial = jax.jit(lambda x: x + 1), jax.device_put(INITIAL)

    def loop(steps: int) -> Array:
        state = initial
        for _ in range(steps):
            state = step(state)
        return np.asarray(state)

    return loop


def _onnxruntime(model: bytes) -> Loop:
    import onnxruntime as ort

    run, fetches = engines.onnxruntime(model).run_with_ort_values, ["y"]

    def loop(steps: int) -> Array:
        state = ort.OrtValue.ortvalue_from_numpy(INITIAL)
        for _ in range(steps):
            (state,) = run(fetches, {"x": state})
        return np.array(state.numpy())

    return loop


def _onnxruntime_bound(model: bytes) -> Loop:
    """Alternate between two fixed buffers: faster than OrtValues, though each state is soon overwritten."""
    session = engines.onnxruntime(model)
    states = [INITIAL.copy(), INITIAL.copy()]
    bindings = [engines.bind(session, {"x": old}, {"y": new}) for old, new in (states, states[::-1])]
    run = session.run_with_iobinding

    def loop(steps: int) -> Array:
        states[0][...] = INITIAL
        for binding in islice(cycle(bindings), steps):
            run(binding)
        return states[steps % 2].copy()

    return loop
