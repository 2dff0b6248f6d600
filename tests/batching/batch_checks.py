"""Comparing streams that step together with streams that step alone."""

import contextlib

import ml_dtypes
import numpy as np
from samples import FLOATS, HALVES, dtype_name


def assert_equal(actual, expected):
    """Lists or dicts of arrays have the same types, shapes and values."""
    for ours, theirs in _differing(actual, expected):
        np.testing.assert_array_equal(ours, theirs)


def assert_close(actual, expected):
    """The same, but floats may differ as sums in another order do: by ulps of the largest finite value."""
    for ours, theirs in _differing(actual, expected):
        if dtype_name(theirs) not in FLOATS:
            np.testing.assert_array_equal(ours, theirs)
            continue
        error = (1 if dtype_name(theirs) in HALVES else 32) * float(ml_dtypes.finfo(theirs.dtype).eps)
        ours, theirs = ours.astype(float), theirs.astype(float)
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        if not (np.isfinite(theirs).all() and np.abs(ours - theirs).max() <= error * largest):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=error * largest)


def _differing(actual, expected):
    """The pairs whose bytes differ. Most do not, and numpy's assertions are slow."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], expected.values()
    for ours, theirs in zip(actual, expected, strict=True):
        assert type(ours) is type(theirs)
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.tobytes() != theirs.tobytes():
            yield ours, theirs


def state_of(stream):
    return {name: handle.numpy() for name, handle in stream.state.items()}


@contextlib.contextmanager
def stacking(sess, expected=True):
    """A batch that fails is run again stream by stream, so right results alone do not show that it works."""
    before = sess.stats().batched_steps
    yield
    assert sess.stats().batched_steps > before or not expected, "no step ran stacked"


@contextlib.contextmanager
def noting(context):
    try:
        yield
    except Exception as error:
        error.add_note(str(context))
        raise
