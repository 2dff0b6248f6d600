"""External data, and files that change once they are loaded."""

import os
import resource
import shutil
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx_oracle import assert_same, data, declare, graph, model, node

import hilt
from hilt.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError

TABLE, WEIGHTS, ROWS = data((700, 64)), data((64, 80)), {"i": np.int64([699, 0])}
# No half holds this, so a plan uses the table as it is in the file.
TABLE[1, 0] = 0.1
EXPECTED = {"rows": TABLE[[699, 0]], "y": TABLE[[699, 0]] @ WEIGHTS}


def save(folder, external=True, scale=1):
    """Returns the model's path, and that of the file with its weights."""
    nodes = [node("Gather", "table i", "rows"), node("MatMul", "rows w", "y")]
    proto = model(
        nodes, [declare("i", "int64")], [declare("y")], {"table": TABLE * scale, "w": WEIGHTS * scale}
    )
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(
        proto, folder / "model.onnx", save_as_external_data=external, location="weights", size_threshold=0
    )
    return folder / "model.onnx", folder / ("weights" if external else "model.onnx")


def overwrite(path, contents):
    before = path.stat()
    path.write_bytes(contents)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path, contents):
    path.with_name("new").write_bytes(contents)
    path.with_name("new").rename(path)


def flip_one_bit(path, _):
    contents = bytearray(path.read_bytes())
    contents[contents.index(TABLE[699].tobytes()) + 3] ^= 0x80
    overwrite(path, contents)


def restore(path, other):
    original = path.read_bytes()
    overwrite(path, other)
    replace(path, original)


HARMFUL = {
    "overwritten": overwrite,
    "one bit": flip_one_bit,
    "cut short": lambda path, _: os.truncate(path, 999),
}
HARMLESS = {
    "touched": lambda path, _: os.utime(path, (1, 1)),
    "written again": lambda path, _: path.write_bytes(path.read_bytes()),
    "deleted": lambda path, _: path.unlink(),
    "replaced": replace,
    "restored": restore,
}
either_place = pytest.mark.parametrize("external", [False, True], ids=["inline", "external"])


@either_place
@pytest.mark.parametrize("change", HARMFUL)
def test_changed_weights_are_an_error_until_they_are_back(change, external, tmp_path):
    path, weights = save(tmp_path, external)
    sess, original = hilt.Session(hilt.load(path)), weights.read_bytes()
    HARMFUL[change](weights, save(tmp_path / "other", external, 2)[1].read_bytes())
    with pytest.raises(FailedPreconditionError, match=rf'{weights.name}" has changed'):
        sess.run("y", ROWS)
    weights.write_bytes(original)
    assert_same(sess.run("y", ROWS), EXPECTED["y"])


@either_place
@pytest.mark.parametrize("change", HARMFUL)
def test_weights_that_are_in_use_outlast_their_file(change, external, tmp_path):
    path, weights = save(tmp_path, external)
    sess = hilt.Session(hilt.load(path))
    sess.run("y", ROWS)
    HARMFUL[change](weights, save(tmp_path / "other", external, 2)[1].read_bytes())
    assert_same(sess.run("y", ROWS), EXPECTED["y"])
    assert_same(hilt.Session(sess.graph).run("rows", ROWS), EXPECTED["rows"])


@either_place
@pytest.mark.parametrize("change", HARMLESS)
def test_unchanged_bytes_go_on_working(change, external, tmp_path):
    path, weights = save(tmp_path, external)
    sess = hilt.Session(hilt.load(path))
    HARMLESS[change](weights, save(tmp_path / "other", external, 2)[1].read_bytes())
    assert_same(sess.run("y", ROWS), EXPECTED["y"])


@either_place
def test_graphs_of_one_file_share_a_table_only_while_it_is_the_same(external, tmp_path):
    def table():
        return np.asarray(hilt.Session(hilt.load(path)).run(hilt.keep("table")))

    path, weights = save(tmp_path, external)
    first = table()
    assert np.shares_memory(first, table())
    overwrite(weights, save(tmp_path / "other", external, 2)[1].read_bytes())
    assert_same(table(), 2 * TABLE)
    assert_same(first, TABLE)


def test_a_model_may_have_more_files_than_can_be_open(tmp_path):
    names = [f"w{index}" for index in range(600)]
    weights = {name: np.full(4096, index, np.float32) for index, name in enumerate(names)}
    proto = model([node("Sum", " ".join(["x", *names]), "y")], [declare("x")], [declare("y")], weights)
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, limits[1]))
    try:
        loaded = hilt.load(tmp_path / "model.onnx")
        assert_same(hilt.Session(loaded).run("y", {"x": 0}), sum(weights.values()))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    shutil.copy(tmp_path / "w1", tmp_path / names[-1])
    with pytest.raises(FailedPreconditionError, match=names[-1]):
        hilt.Session(loaded).run("y", {"x": 0})


def cached(cache, repository="models--a--b", shared=("model.onnx", "weights")):
    """Lays a model out as huggingface_hub does, with these files in the store that repositories share."""
    folder, blobs = cache / repository / "snapshots" / "main" / "onnx", cache / repository / "blobs"
    files = save(folder)
    for path, digit in zip(files, "12", strict=True):
        blobs.mkdir(exist_ok=True)
        blob = path.rename(blobs / (digit * 40))
        path.symlink_to(os.path.relpath(blob, folder))
        if path.name in shared:
            (prefix := cache / "blobs" / (digit * 2)).mkdir(parents=True, exist_ok=True)
            (cache / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
            blob.symlink_to(os.path.relpath(blob.rename(prefix / (digit * 64)), blobs))
    return files


@pytest.mark.parametrize("shared", ["", "weights", "model.onnx", "model.onnx weights"])
def test_a_hugging_face_cache(shared, tmp_path):
    files = cached(tmp_path / "cache", shared=shared.split())
    for path in files:
        (tmp_path / path.name).symlink_to(path)
    for path in files[0], tmp_path / "model.onnx":
        assert_same(hilt.Session(hilt.load(path)).run("y", ROWS), EXPECTED["y"])


def test_a_comparison_with_onnxruntime_follows_links_and_sees_a_change(tmp_path):
    path, weights = cached(tmp_path)
    sess = hilt.Session(hilt.load(path))
    assert hilt.debug.first_divergence(sess, "y", ROWS, "onnxruntime") is None
    flip_one_bit(weights, None)
    with pytest.raises(FailedPreconditionError, match="the model has changed"):
        hilt.debug.first_divergence(sess, "y", ROWS, "onnxruntime")


@pytest.mark.parametrize("target", ["elsewhere", "another repository", "another store", "an unmarked store"])
def test_a_link_out_of_a_cached_repository_is_refused(target, tmp_path):
    path, weights = cached(tmp_path)
    link, goal = {
        "elsewhere": (weights.parent / weights.readlink(), save(tmp_path / "secret")[1]),
        "another repository": (weights, cached(tmp_path, "models--c--d")[1]),
        "another store": (weights.parent / weights.readlink(), cached(tmp_path / "other")[1].resolve()),
        "an unmarked store": (tmp_path / "blobs" / ".huggingface-shared-blobs", tmp_path / "nothing"),
    }[target]
    link.unlink()
    link.symlink_to(goal)
    with pytest.raises(InvalidArgumentError, match="links outside"):
        hilt.load(path)


def same_as_onnxruntime(proto, folder, feeds):
    (path := folder / "model.onnx").write_bytes(proto.SerializeToString())
    (expected,) = onnxruntime.InferenceSession(path).run(["y"], feeds)
    assert_same(hilt.Session(hilt.load(path)).run("y", feeds), expected)


def outside(shape, name="", **entries):
    tensor = onnx.TensorProto(name=name, dims=shape, data_type=1, data_location=1)
    for key, value in ({"location": "data"} | entries).items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


@pytest.mark.parametrize("where", ["graph", "branch", "loop", "function"])
def test_attributes_in_external_data(where, tmp_path):
    (tmp_path / "data").write_bytes(TABLE.tobytes())
    nodes = [
        node("Constant", "", "large", value=outside([100, 64], offset=4)),
        node("Shape", "large", "shape"),
        node("ConstantOfShape", "shape", "filled", value=outside([1], offset=8)),
        node("Add", "large filled", "y" if where == "graph" else "sum"),
    ]
    function = helper.make_function("local", "F", [], ["sum"], nodes, [helper.make_opsetid("", 18)])
    branch = graph(nodes, [], [declare("sum")])
    step, going = declare("step", "int64", []), declare("going", bool, [])
    body = graph(nodes, [step, going], [going, declare("sum")])
    outer = {
        "graph": nodes,
        "branch": [node("If", "p", "y", then_branch=branch, else_branch=branch)],
        "loop": [node("Loop", "n p", "y", body=body)],
        "function": [node("F", "", "y", domain="local")],
    }[where]
    proto = model(outer, [declare("p", bool, [])], [declare("y")], {"n": np.int64(2)}, domains=["local"])
    proto.functions.extend([function] * (where == "function"))
    same_as_onnxruntime(proto, tmp_path, {"p": np.array(True)})
    sess = hilt.Session(hilt.load(tmp_path / "model.onnx"))
    with warnings.catch_warnings(action="error"):
        assert hilt.debug.first_divergence(sess, "y", {"p": True}, "onnxruntime") is None


@pytest.mark.parametrize("entries", [{"length": 0}, {"location": "inner/../data"}, {"offset": 2}], ids=str)
def test_ways_to_name_external_data(entries, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "data").write_bytes(bytes(entries.get("offset", 0)) + TABLE.tobytes())
    proto = model([node("Neg", "w", "y")], [], [declare("y")], {"w": outside([700, 64], "w", **entries)})
    same_as_onnxruntime(proto, tmp_path, {})


def test_missing_data_matters_only_if_something_reads_it(tmp_path):
    weights = {"w": numpy_helper.from_array(WEIGHTS, "w"), "gone": outside([2], "gone")}
    same_as_onnxruntime(model([node("Neg", "w", "y")], [], [declare("y")], weights), tmp_path, {})
    onnx.save(model([node("Neg", "gone", "y")], [], [declare("y")], weights), tmp_path / "model.onnx")
    with pytest.raises(NotFoundError, match='"data"'):
        hilt.load(tmp_path / "model.onnx")
