"""Packages that import onnxruntime give its results under `hilt exec`, and never load its library.

Two run by default. `make test-packages` installs the others, and sets HILT_TEST_PACKAGES=all.
"""

import os
from pathlib import Path

import numpy as np
import pytest
from package_runs import PROGRAMS, prepare, run

NAMES = list(PROGRAMS) if os.environ.get("HILT_TEST_PACKAGES") == "all" else ["magika", "onnx_asr"]
# As a share of an array's largest value. Whatever is no array must be equal.
TOLERANCE = 1e-4


def processes_with(run, *libraries):
    return sum(any(Path(file).name.startswith(libraries) for file in files) for files in run.mapped.values())


@pytest.mark.parametrize("name", NAMES)
def test_the_results_are_onnxruntimes(name, tmp_path):
    prepare(name, tmp_path)
    expected, actual = run(name, tmp_path, through_hilt=False), run(name, tmp_path, through_hilt=True)

    fewest = 3 if name == "fastembed_workers" else 1
    theirs, ours = ("onnxruntime_pybind11_state.", "libonnxruntime"), "_native."
    assert processes_with(expected, *theirs) >= fewest
    assert processes_with(actual, *theirs) == 0
    assert processes_with(actual, ours) >= fewest

    assert list(actual.results) == list(expected.results) != []
    for key, wanted in expected.results.items():
        if isinstance(wanted, np.ndarray):
            allowed = TOLERANCE * np.abs(wanted).max()
            assert allowed > 0, key
            np.testing.assert_allclose(actual.results[key], wanted, 0, allowed, err_msg=key, strict=True)
        else:
            assert wanted, key
            assert actual.results[key] == wanted, key
