"""`install()` changes its whole process, so each test starts one."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import hilt

CAPI = ["", "._pybind_state", ".onnxruntime_inference_collection", ".onnxruntime_pybind11_state"]


def python(source, *flags, **options):
    command = [sys.executable, *flags, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(params=["beside the real one", "alone"])
def run(request, tmp_path):
    if request.param == "beside the real one":
        return python
    # Without `site`, Python finds only what is in this folder. numpy keeps its libraries beside itself.
    (tmp_path / "hilt").symlink_to(Path(hilt.__file__).parent)
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / folder.name).symlink_to(folder)
    options = {"cwd": tmp_path}
    assert (
        python("import importlib.util as u; print(u.find_spec('onnxruntime'))", "-SE", **options) == "None\n"
    )
    return lambda source: python(source, "-SE", **options)


def test_every_way_to_import_gives_hilts_modules(run):
    run(f"""
        import importlib, importlib.util
        import hilt.onnxruntime as ours
        ours.install()

        for name in ["onnxruntime", *(f"onnxruntime.capi{{part}}" for part in {CAPI})]:
            module = importlib.import_module(f"hilt.{{name}}")
            assert importlib.util.find_spec(name).origin == module.__file__, name
            assert importlib.import_module(name) is module, name
            assert module.__name__ == module.__spec__.name == f"hilt.{{name}}"

        import onnxruntime
        import onnxruntime.capi._pybind_state as state
        from onnxruntime import InferenceSession, capi
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf

        assert (onnxruntime, capi, state) == (ours, ours.capi, ours.capi._pybind_state)
        try:
            InferenceSession(b"no model")
        except InvalidProtobuf:
            pass
        else:
            raise AssertionError("nothing was raised")
    """)


def test_what_hilt_lacks_is_not_taken_from_the_real_one(run):
    printed = run("""
        import importlib.util
        import hilt.onnxruntime
        hilt.onnxruntime.install()
        assert importlib.util.find_spec("onnxruntime.quantization") is None
        try:
            import onnxruntime.quantization
        except ModuleNotFoundError as error:
            print(error.name)
    """)
    assert printed == "onnxruntime.quantization\n"


def test_a_second_call_changes_nothing(run):
    run("""
        import sys
        import hilt.onnxruntime
        hilt.onnxruntime.install()
        import onnxruntime
        before = dict(sys.modules)
        hilt.onnxruntime.install()
        assert sys.modules == before and onnxruntime is hilt.onnxruntime
    """)


@pytest.mark.parametrize("first", ["onnxruntime", "onnxruntime.capi._pybind_state"])
def test_it_is_too_late_once_the_real_one_is_imported(first):
    printed = python(f"""
        import sys
        import {first}
        import hilt.onnxruntime
        before = dict(sys.modules)
        try:
            hilt.onnxruntime.install()
        except hilt.errors.FailedPreconditionError as error:
            print(error)
        assert sys.modules == before
    """)
    assert printed.startswith("onnxruntime has been imported already")


def test_the_name_is_never_taken_unasked():
    python("""
        import sys
        import hilt._cli, hilt.debug, hilt.onnxruntime
        assert "onnxruntime" not in sys.modules
        import onnxruntime
        assert onnxruntime.InferenceSession is not hilt.onnxruntime.InferenceSession
    """)
