"""The `onnx` package's node suite. As a program, it prints the counts on a device, and each failure."""

import collections
import functools
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from hilt import onnx_backend
from hilt.errors import UnimplementedError


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def arrays(values):
    return [onnx.numpy_helper.to_array(own) if isinstance(own, onnx.TensorProto) else own for own in values]


def leaves(value):
    """The arrays, and the length of each list. The suite's own comparison cannot take a sequence of scalars."""
    if isinstance(value, list | tuple):
        return [np.array(len(value)), *(leaf for item in value for leaf in leaves(item))]
    return [np.asarray(value)]


def results(case, device):
    """Hilt's results and the expected ones, for each set of data."""
    prepared = onnx_backend.prepare(case.model, device)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return [(prepared.run(arrays(given)), arrays(wanted)) for given, wanted in case.data_sets]


def outcome(case, device):
    """`"passed"`, `"unimplemented"`, or what went wrong."""
    try:
        for actual, expected in results(case, device):
            Runner.assert_similar_outputs(leaves(expected), leaves(actual), case.rtol, case.atol)
    except UnimplementedError:
        return "unimplemented"
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())
    return "passed"


if __name__ == "__main__":
    outcomes = {name: outcome(case, sys.argv[1]) for name, case in cases().items()}
    failures = {name: text for name, text in outcomes.items() if text not in ("passed", "unimplemented")}
    print(*(f"{name}: {text}" for name, text in failures.items()), sep="\n")
    print(collections.Counter("failed" if name in failures else text for name, text in outcomes.items()))
