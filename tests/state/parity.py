"""Runs one TensorFlow 1 program under TensorFlow and under Hilt."""

import numpy as np
import tensorflow

from hilt.compat import v1

REAL = tensorflow.compat.v1


def variable(tf, value, **options):
    """A variable that is not a reference variable in either library."""
    return tf.Variable(value, use_resource=True, **options)


def attempt(call, *arguments, **options):
    """What `call` returns, or the name of the class of what it raises."""
    try:
        return call(*arguments, **options)
    except Exception as error:
        return type(error).__name__


def transcript(program, tf, **options):
    """What `program(tf, sess)` yields."""
    config = tf.ConfigProto(operation_timeout_in_ms=20_000, **options)
    with tf.Graph().as_default(), tf.Session(config=config) as sess:
        return list(program(tf, sess))


def assert_same(actual, expected, rtol=0, where="result"):
    message = f"{where}: {actual!r}, expected {expected!r}"
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), message
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple) and len(actual) == len(expected), message
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, rtol, f"{where}[{index}]")
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol, strict=True, err_msg=message)
    else:
        np.testing.assert_array_equal(actual, expected, message, strict=True)


def check(program, rtol=0, **tensorflow_options):
    expected = transcript(program, REAL, **tensorflow_options)
    assert expected
    assert_same(transcript(program, v1), expected, rtol)
