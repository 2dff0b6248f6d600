"""`hilt exec` is `python`, but for what `import onnxruntime` gives."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PYTHON, EXEC = [sys.executable], [str(Path(sys.executable).with_name("hilt")), "exec"]
WHICH = "import onnxruntime; print(onnxruntime.__name__)"
DESCRIBE = """
import os, signal, sys
print(sys.argv, __name__, __spec__ and __spec__.name, sys.path[0], sys.executable, sys.flags)
print([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGTERM)])
print(sys.stdin.read(), sys.stdout.errors, sorted(sys.modules), os.getcwd() in sys.path[1:])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, source):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))
    return name


def run(*command, stdin="typed"):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout, done.stderr


def printed(*command):
    status, output, errors = run(*command)
    assert status == 0, errors
    return output.split()


@pytest.mark.parametrize(
    "arguments",
    [
        ["tool/main.py"],
        ["tool/main.py", "--help", "-m", "--", "", "a b", "*.py", "-h", "--version"],
        ["-m", "tool.main", "-h", "--", "x"],
        ["-mtool.main"],
        ["-m", "tool", "--help"],
        ["tool"],
        ["-c", DESCRIBE, "x"],
    ],
    ids=lambda arguments: " ".join(arguments)[:30],
)
def test_a_program_sees_what_it_would_under_python(arguments):
    write("tool/main.py", DESCRIBE)
    write("tool/__main__.py", DESCRIBE)
    status, output, errors = run(*PYTHON, *arguments)
    assert (status, "typed" in output) == (0, True)
    assert run(*EXEC, *arguments) == (status, output, errors)


def test_a_program_on_standard_input():
    assert run(*EXEC, "-", stdin=WHICH) == (0, "hilt.onnxruntime\n", "")


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('why')", 1),
        ("1 / 0", 1),
        ("def", 1),
        ("import os; os.kill(os.getpid(), 9)", -9),
    ],
)
def test_a_program_ends_as_under_python(source, status):
    expected = run(*PYTHON, write("end.py", source))
    assert expected[0] == status
    assert run(*EXEC, "end.py") == expected


@pytest.mark.parametrize("arguments", [["absent.py"], ["-m", "absent"]])
def test_a_missing_program_is_reported_as_by_python(arguments):
    expected = run(*PYTHON, *arguments)
    assert "absent" in expected[2]
    assert run(*EXEC, *arguments) == expected


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 5), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_reaches_the_program(number, status):
    source = """
        import os, time
        try:
            print(os.getpid(), flush=True)
            time.sleep(100)
        except KeyboardInterrupt:
            raise SystemExit(5)
    """
    with subprocess.Popen([*EXEC, write("wait.py", source)], stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait(60) == status


@pytest.mark.parametrize(
    "first",
    [
        "import onnxruntime",
        "from onnxruntime import InferenceSession",
        "from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument",
        "import onnxruntime.capi._pybind_state; assert onnxruntime.capi.__name__.startswith('hilt.')",
        "import importlib; assert importlib.import_module('onnxruntime').__name__ == 'hilt.onnxruntime'",
        "import importlib.util; assert 'hilt' in importlib.util.find_spec('onnxruntime').origin",
        "import importlib.util; assert 'hilt' in importlib.util.find_spec('onnxruntime.capi').origin",
        "import hilt.onnxruntime; hilt.onnxruntime.install()",
    ],
)
def test_each_first_import_gives_hilt(first):
    source = f"""
        {first}
        import sys, onnxruntime
        onnxruntime.install()
        names = [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]
        print(all(sys.modules[name] is sys.modules[f"hilt.{{name}}"] for name in names), onnxruntime.__name__)
    """
    assert printed(*EXEC, write("first.py", source)) == ["True", "hilt.onnxruntime"]


def test_threads_that_import_at_once_all_get_hilt():
    source = """
        import threading
        from concurrent.futures import ThreadPoolExecutor

        def session_class(_):
            barrier.wait()
            import onnxruntime
            return onnxruntime.InferenceSession

        barrier = threading.Barrier(8)
        with ThreadPoolExecutor(8) as pool:
            classes = set(pool.map(session_class, range(8)))
        import hilt.onnxruntime
        print(classes == {hilt.onnxruntime.InferenceSession})
    """
    assert printed(*EXEC, write("threads.py", source)) == ["True"]


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
@pytest.mark.parametrize("parent", ["pass", "import onnxruntime"])
def test_workers_get_hilt(method, parent):
    source = f"""
        import multiprocessing

        def which():
            import onnxruntime
            return onnxruntime.__name__

        if __name__ == "__main__":
            {parent}
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print(pool.apply(which))
    """
    assert printed(*EXEC, write("workers.py", source)) == ["hilt.onnxruntime"]


def test_subprocesses_get_hilt_in_any_folder_and_through_a_shell():
    write("child/which.py", WHICH)
    source = """
        import shlex, subprocess, sys
        subprocess.run([sys.executable, "which.py"], cwd="child", check=True)
        subprocess.run(f"{shlex.quote(sys.executable)} child/which.py", shell=True, check=True)
    """
    assert printed(*PYTHON, write("parent.py", source)) == ["onnxruntime"] * 2
    assert printed(*EXEC, "parent.py") == ["hilt.onnxruntime"] * 2


def test_the_callers_search_path_comes_next(monkeypatch):
    write("own/helper.py", "NAME = 'helper'")
    write("own/onnxruntime.py", "")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("own"), prepend=os.pathsep)
    script = write("main.py", f"import helper; print(helper.NAME); {WHICH}")
    assert printed(*EXEC, script) == ["helper", "hilt.onnxruntime"]


def test_only_onnxruntime_is_added_to_the_search_path():
    source = "import pkgutil, sys; print(*(found.name for found in pkgutil.iter_modules(sys.path[1:2])))"
    assert printed(*EXEC, "-c", source) == ["onnxruntime"]


@pytest.mark.parametrize("arguments", [[], ["-I", "which.py"], ["-Em", "which"], ["--", "which.py"]])
def test_pythons_own_options_are_refused(arguments):
    write("which.py", WHICH)
    status, output, errors = run(*EXEC, *arguments)
    assert (status, output) == (2, "")
    assert "give a SCRIPT" in errors


@pytest.mark.parametrize("start", [f"#!{sys.executable}", "#!/bin/sh\n'''exec' python \"$0\"\n' '''"])
def test_a_console_script_is_answered_with_a_line_that_runs_it(start, monkeypatch):
    Path(write("my bin/tool", f"{start}\n{WHICH}")).chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("my bin"), prepend=os.pathsep)
    status, output, errors = run(*EXEC, "tool")
    assert (status, output) == (2, "")
    assert printed(*EXEC, *shlex.split(errors.partition("path: hilt exec ")[2])) == ["hilt.onnxruntime"]
    assert printed(*EXEC, write("tool", "print('here')")) == ["here"]


@pytest.mark.parametrize(("name", "advice"), [("python3", "Leave it out"), ("sh", "not a Python program")])
def test_another_command_is_explained(name, advice, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    status, _, errors = run(*EXEC, name, "main.py")
    assert (status, advice in errors) == (2, True)
    status, _, errors = run(*EXEC, shutil.which(name), "main.py")
    assert (status, advice in errors) == (2, True)


def test_help():
    assert "(SCRIPT | -m MODULE) [ARGS]..." in " ".join(printed(*EXEC, "--help"))
