"""The installed `hilt` command, in pipes and in a pseudo-terminal."""

import json
import os
import pickle
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pexpect
import psutil
import pytest
from faults import floats_of_run, small_model, with_changed_weight
from onnx import helper, numpy_helper

import hilt
import hilt.compat.v1 as tf
from assets import fetch
from hilt import debug
from hilt._protos.schema import SavedModel
from hilt.debug._text import byte_count

HILT = str(Path(sys.executable).with_name("hilt"))
ODD = "[red]a/../b\x1b[2J c"
SHOWN = "[red]a/../b\\x1b[2J c"
SILERO = "silero.onnx --inputs feeds.npz"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, speech):
    monkeypatch.chdir(tmp_path)
    Path("silero.onnx").symlink_to(fetch("silero_vad"))
    np.savez("feeds.npz", **speech)
    nodes = [
        helper.make_node("Log", ["x=1"], [ODD], ODD),
        helper.make_node("Neg", [ODD], ["result"], "negate"),
    ]
    Path("odd.onnx").write_bytes(small_model(nodes, ["x=1"], ["result"]))


def run(line, code=0, **options):
    done = subprocess.run([HILT, *shlex.split(line)], capture_output=True, text=True, timeout=120, **options)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    return done.stderr if code == 2 and "--json" not in line else done.stdout


def as_json(line, code=0):
    return json.loads(run(f"{line} --json", code), parse_constant=pytest.fail)


def terminal(line):
    env = {**os.environ, "TERM": "xterm", "INPUTRC": os.devnull}
    env.pop("COLUMNS", None)
    return pexpect.spawn(HILT, shlex.split(line), dimensions=(24, 80), encoding="utf-8", timeout=60, env=env)


def test_devices():
    assert [device["name"] for device in as_json("devices")][:1] == ["cpu:0"]
    assert re.search(r"^wgpu:0 +\S", run("devices"), re.MULTILINE)


def test_inspect():
    described = as_json("inspect silero.onnx")
    state = {
        "name": "stateN",
        "dtype": "float32",
        "shape": [2, None, 128],
        "size_names": [None, "batch", None],
    }
    assert state in described["outputs"]
    assert (described["file_bytes"], described["missing_ops"]) == (fetch("silero_vad").stat().st_size, [])
    Path("lacks.onnx").write_bytes(
        small_model([helper.make_node(ODD, ["x"], ["y"], domain="custom")], "x", "y")
    )
    assert as_json("inspect lacks.onnx", 1)["ops"] == {f"custom.{ODD}": 1}
    assert "Hilt lacks:\n  [red]" in run("inspect lacks.onnx", 1)


def test_inspect_counts_ops_as_a_graph_does():
    assert "3 ops: 1 for inputs and constants, and 2 below\n" in run("inspect odd.onnx")
    assert repr(hilt.load("odd.onnx")).startswith("<hilt.Graph of 3 ops")


def test_a_size_has_no_exponent():
    assert list(map(byte_count, [999, 1000, 1023 * 1000, 1023 * 1001])) == [
        "999 B",
        "0.977 KiB",
        "999 KiB",
        "0.977 MiB",
    ]
    assert byte_count(999.7 * 1024) == "0.976 MiB"


def save_model(graph, inputs, outputs):
    """Writes the SavedModel `saved`, whose signature has these keys."""
    ends = {"inputs": inputs, "outputs": outputs}
    signature = {kind: {key: {"name": x.name} for key, x in keyed.items()} for kind, keyed in ends.items()}
    meta = {
        "meta_info_def": {"tags": ["serve"]},
        "graph_def": graph.as_graph_def(),
        "signature_def": {"serving_default": signature},
    }
    Path("saved").mkdir()
    Path("saved/saved_model.pb").write_bytes(SavedModel(meta_graphs=[meta]).SerializeToString())


def test_a_saved_model_goes_by_the_keys_of_its_signature():
    with hilt.Graph().as_default() as graph:
        x = hilt.placeholder(hilt.float32, [None], "inner_x")
        y, z = hilt.add(x, 1, "inner_y"), hilt.negative(x, "inner_z")
    save_model(graph, {"state": x}, {"state": y, "score": z})
    np.savez("keyed.npz", state=[2], other=[0])
    np.savez("named.npz", **{"inner_x:0": [2], "other": [0]})
    np.savez("wrong.npz", score=np.float32([7]))
    state, score = "state\n  float32 [1], 3\n", "score\n  float32 [1], -2\n"
    assert run("run saved -i state=keyed.npz --save out") == score + state
    assert run("run saved -i state=named.npz -o state") == state
    commands = "set state=[0]\nunset state\ncont\nprint state\ncont score\n"
    assert run("step saved -i state=[2]", input=commands) == score + state + state + score
    assert as_json("diff saved -i state=[2] --against out") == {"finding": None}
    assert as_json("diff saved -i state=[2] --against wrong.npz", 1)["finding"]["tensor"] == z.name
    assert as_json("bench saved --seconds 0")["inputs"][0]["name"] == "state"
    assert "'state' is float32 [?], so give a shape" in run("run saved -i state=zeros", 2)
    assert "did you mean 'score'?" in run("run saved -i state=[1] -o scor", 2)
    assert "input 'state': cannot feed" in run("run saved -i state=[[1]]", 2)
    with pytest.raises(KeyError, match=r"use graph.outputs\[\\?'score"):
        hilt.load("saved").get_tensor_by_name("score")
    with pytest.raises(ValueError, match=r"use graph.inputs\['state'\] or graph.outputs\['state'\]"):
        hilt.Session(hilt.load("saved")).run([], {"state": [1]})


def test_text_is_shown_as_text_and_integers_in_full():
    with hilt.Graph().as_default() as graph:
        words = hilt.constant(["grün 语".encode(), "\x1b[2J\n\u202e\x9b".encode(), b"\xff"])
        outputs = {"id": hilt.constant(2**53 + 1, hilt.int64), "ids": hilt.constant([0, 50256])}
        save_model(graph, {}, outputs | {"word": words[0], "words": words})
    assert run("run saved", encoding="utf-8").splitlines() == [
        *("id", "  int64 [], 9007199254740993"),
        *("ids", "  int32 [2], 0 to 50256, mean 2.513e+04", "  [    0 50256]"),
        *("word", "  string []", "  'grün 语'"),
        *("words", "  string [3]", r"  ['grün 语' '\x1b[2J\n\u202e\x9b' b'\xff']"),
    ]


def test_inspect_shows_sizes_and_metadata_as_text():
    model = onnx.load("odd.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = ODD
    helper.set_model_props(model, {ODD: f"grün\n{ODD}", "words": "w" * 999, "": ""})
    onnx.save(model, "notes.onnx")
    printed = run("inspect notes.onnx")
    assert f"float32 [{SHOWN}]" in printed and f"{SHOWN}  grün\\n{SHOWN}" in printed
    assert "w" * 201 not in printed and as_json("inspect notes.onnx")["metadata"]["words"] == "w" * 999
    with terminal("inspect notes.onnx") as child:
        printed = child.read()
    assert (SHOWN in printed, "\x1b[2J" in printed) == (True, False)


def test_inspect_counts_variables():
    with tf.Graph().as_default(), tf.Session() as sess:
        tf.identity(tf.Variable(np.ones((5, 4), np.float32))), tf.Variable(np.ones(3, np.int64))
        sess.run(tf.global_variables_initializer())
        tf.train.Saver().save(sess, "./saved")
    assert "23 variable elements (104 B)" in run("inspect saved")


@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ("inspect absent.onnx", "NotFoundError", "No such file"),
        ("run", "UsageError", "MODEL"),
        ("check odd.onnx --threads 0", "UsageError", "--threads"),
        ("bench odd.onnx --seconds nan", "UsageError", "finite"),
    ],
)
def test_errors_are_json_too(line, kind, message):
    error = as_json(line, 2)["error"]
    assert (error["type"], message in error["message"]) == (kind, True)


def test_diff_goes_by_content():
    with open("arrays.onnx", "wb") as arrays, open("lone", "wb") as lone:
        np.savez(arrays, result=np.float32([5]))
        np.save(lone, np.float32([5]))
    Path("model.npz").symlink_to("odd.onnx")
    run("run odd.onnx -i x=1=[2] --save results")
    for against in ["arrays.onnx", "lone", "results"]:
        assert as_json(f"diff odd.onnx -i x=1=[1] --against {against}", 1)["finding"]["tensor"] == "result"
    assert as_json("diff odd.onnx -i x=1=[1] --threads 1 --against model.npz") == {"finding": None}


def test_run_takes_each_kind_of_input(speech):
    np.save("frame.npy", speech["input"])
    whole = as_json(f"run {SILERO} --save out.safetensors --dump all.safetensors")
    assert whole == as_json("run silero.onnx -i input=frame.npy -i state=feeds.npz -i sr=16000")
    assert whole["output"]["values"] == debug.load_dump("out.safetensors")["output"].tolist()
    assert whole["output"]["min"] > 0.9
    assert run(f"diff {SILERO} --against all.safetensors").startswith("Nothing differs")
    noise = "run silero.onnx -i input=random:2x576 -i state=zeros:2x2x128 -i sr=feeds.npz:sr -o output"
    assert as_json(noise) == as_json(noise) != as_json(f"{noise} --seed 1")
    assert as_json("run odd.onnx -i x=1=[0,-1,1]")["result"]["values"] == ["inf", "nan", 0]


def test_check():
    assert as_json(f"check {SILERO} -d wgpu") == {"finding": None}
    finding = as_json("check odd.onnx -i x=1=[1,-1]", 1)["finding"]
    assert (finding["tensor"], finding["index"], finding["inputs"]["x=1"]["min"]) == (ODD, [1], -1)


def test_diff(speech, tmp_path):
    arrays = floats_of_run("silero_vad", speech, tmp_path)
    model, victim, _ = with_changed_weight("silero_vad", arrays, 3)
    Path("changed.onnx").write_bytes(model)
    np.savez("saved.npz", **arrays)
    for against in ["onnxruntime", "wgpu", "saved.npz"]:
        assert as_json(f"diff {SILERO} --against {against}") == {"finding": None}
    assert as_json(f"diff {SILERO} --against changed.onnx", 1)["finding"]["tensor"] == victim


def test_profile():
    assert as_json("profile odd.onnx -i x=1=ones:99 --trace trace.json")["kernels"][0]["nodes"] == [
        ODD,
        "negate",
    ]
    assert json.loads(Path("trace.json").read_text())["traceEvents"][-1]["name"] == f"{SHOWN} + negate"
    assert len(run(f"profile {SILERO} --top 3").splitlines()) == 5
    timed = as_json(f"profile {SILERO} --top 3")
    assert len(timed["kernels"]) == 3 < timed["kernel_count"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect absent.onnx", "absent.onnx.*No such file"),
        ("inspect feeds.npz", "it is a zip archive"),
        (f"run {SILERO} -o outptu", 'outptu.*"output"'),
        (f"run {SILERO} -i stat=1", 'stat.*"state"'),
        (f"run {SILERO} -i state=zeros:3x1x128", r"\[2, \?, 128\].*\[3, 1, 128\]"),
        (f"run {SILERO} -i state=zeros", "give a shape, as in zeros:2x1x128"),
        (f"run {SILERO} -i state=ones:99999999x99999999", "cannot make"),
        (f"run {SILERO} -i state=random:-1", "not a shape"),
        (f"run {SILERO} -i state=absent.npy", "absent.npy.*No such file"),
        (f"run {SILERO} -i state=feeds.npz:other", "no array 'other'"),
        (f"run {SILERO} -i state=[1,", "is no value"),
        (f"run {SILERO} -i state", "NAME=VALUE"),
        (f"run {SILERO} -d cpu:x", "cpu:x"),
        (f"run {SILERO} --save absent/out", "cannot write"),
        ("check silero.onnx -i sr=16000", "give these inputs.*\n  input: .*\n  state: "),
        (f"diff {SILERO} --against onnxrutime", "a device or a file"),
    ],
)
def test_a_mistake_gets_one_message(line, message):
    printed = run(line, 2)
    assert re.search(message, printed)
    assert printed.startswith("error: ") and printed.count("error: ") == 1


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_nothing_is_unpickled():
    np.savez("objects.npz", state=np.array([Trap()]))
    Path("plain.npy").write_bytes(pickle.dumps(Trap()))
    for option in ["--inputs objects.npz", "-i state=objects.npz", "-i state=plain.npy"]:
        assert "pickled objects, which are never loaded" in run(f"run {SILERO} {option}", 2)
    assert not Path("unpickled").exists()


def test_without_onnxruntime():
    Path("onnxruntime.py").write_text("raise ModuleNotFoundError(name='onnxruntime')")
    printed = run(f"diff {SILERO} --against onnxruntime", 2, env={**os.environ, "PYTHONPATH": "."})
    assert printed == "error: this comparison needs onnxruntime: pip install onnx onnxruntime\n"


@pytest.mark.parametrize(("command", "code"), [("check", 1), ("profile", 0), (f"run -o '{ODD}'", 0)])
def test_names_stay_text_in_a_pipe_and_in_a_terminal(command, code):
    line = f"{command} odd.onnx -i x=1=[-1,2]"
    assert SHOWN in run(line, code)
    with terminal(line) as child:
        printed = child.read()
    assert (SHOWN in printed, "\x1b[2J" in printed, child.exitstatus) == (True, False, code)


@pytest.mark.parametrize("command", ["profile", "bench --seconds 0"])
def test_a_terminal_shows_progress_and_fits_80_columns(command):
    with terminal(f"{command} {SILERO}") as child:
        printed = child.read()
    assert "timing" in printed
    assert max(map(len, re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", printed).splitlines())) <= 80


def test_the_prompt_in_a_terminal():
    with terminal("step odd.onnx -i x=1=[1,1]") as child:

        def answer(keys, *expected):
            child.expect_exact("(hilt) ")
            child.send(keys)
            for text in expected:
                child.expect_exact(text)

        answer("\r", f"{SHOWN} (Log)", "all 0")
        answer("se\t[r\t=[3,4]\r")
        answer("cont res\t\r", "[-3. -4.]")
        answer("half a line", "half a line")
        # Python notices a signal at a prompt only while it waits for a key.
        while psutil.Process(child.pid).status() != psutil.STATUS_SLEEPING:
            time.sleep(0.01)
        child.sendintr()
        answer("print reslut\r", "error: ", '"result"')
        answer("unset [red]a/../b\\x1b[2J \t\r")
        answer("info result\r", "negate (Neg)", "not reached")
        answer("list\r", "Placeholder", "Log", "Neg")
        answer("help\r", "step [N]")
        answer("step 5\r", "at its end")
        answer("\x04")
        child.expect(pexpect.EOF)
    assert child.exitstatus == 0


def test_the_prompt_reads_a_script():
    assert run("step odd.onnx -i x=1=[1]", input="set x=1=[0]\ncont\n") == "result\n  float32 [1], 1 inf\n"
    windows = "\ufeffset\tx=1=[0]\r\ncont\r\n"
    assert run("step odd.onnx -i x=1=[1]", input=windows, encoding="utf-8").endswith("1 inf\n")
    assert "reslut" in run("step odd.onnx -i x=1=[1]", 2, input="print reslut\ncont\nquit\n")


def test_only_the_command_imports_click_and_rich():
    program = "import sys, hilt; hilt.debug.Stepper; print({'click', 'rich', 'onnx'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_explain():
    fed, unfed = as_json(f"explain {SILERO}"), as_json("explain silero.onnx")
    assert any(kernel["name"].startswith("conv") for kernel in fed["kernels"])
    # The rate decides which half of the model runs.
    assert not any(kernel["depth"] for kernel in fed["kernels"])
    assert {"if true", "if false"} <= {kernel["name"] for kernel in unfed["kernels"]}
    assert f"ops    {SHOWN} negate" in run("explain odd.onnx -i x=1=ones:3")


def test_quantised_weights_are_compared_with_the_exact_ones():
    weights = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    nodes = [helper.make_node("Tanh", ["x"], ["h"]), helper.make_node("MatMul", ["h", "w"], ["y"], "dense")]
    ends = ([helper.make_tensor_value_info(name, 1, [1, 256])] for name in "xy")
    graph = helper.make_graph(nodes, "layer", *ends, [numpy_helper.from_array(weights, "w")])
    Path("layer.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    line = "diff layer.onnx -i x=random --against layer.onnx"
    assert "Nothing differs" in run(line)
    assert json.loads(run(f"{line} --weights int4 --json", 1))["finding"]["tensor"] == "y"
    assert "Nothing differs" in run(f"{line} --weights int8 --atol 1")
