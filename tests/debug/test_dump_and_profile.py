import itertools
import json

import numpy as np
import pytest
import safetensors.numpy
from faults import small_model
from onnx import helper
from samples import EVERY, assert_same, data

import hilt
from hilt import debug
from hilt.errors import DataLossError, InvalidArgumentError, NotFoundError, UnimplementedError


def test_a_dump_has_every_tensor_in_the_order_of_the_run(sess, tmp_path):
    feeds = {hilt.placeholder(dtype, name=dtype): data((2, 3), dtype) for dtype in EVERY}
    v = hilt.Variable(2.0)
    sess.run(v.initializer)
    fetches = [*map(hilt.transpose, feeds), v.assign_add(1)]
    debug.dump(sess, fetches, feeds, tmp_path / "run")
    loaded = debug.load_dump(tmp_path / "run")
    for (x, value), y in zip(feeds.items(), fetches, strict=False):
        assert_same(loaded[x.name], value)
        assert_same(loaded[y.name], value.T)
    assert (loaded[v.handle.name], loaded[fetches[-1].name], list(loaded)[-1]) == (None, 3, fetches[-1].name)
    assert (sess.run(v), sess.stats().live_handles) == (2, 0)


def test_any_name_survives_and_safetensors_reads_the_file(tmp_path):
    names = ["../x", "__metadata__", "__metadata___", "\x1b[2J", "crc32c:../x"]
    nodes = [helper.make_node("Neg", [a], [b]) for a, b in itertools.pairwise(names)]
    sess = hilt.Session(hilt.load(small_model(nodes, names[:1], names[-1:])))
    debug.dump(sess, names[-1], {names[0]: [1]}, tmp_path / "run")
    loaded = debug.load_dump(tmp_path / "run")
    assert (list(loaded), [array.item() for array in loaded.values()]) == (names, [1, -1, 1, -1, 1])
    assert safetensors.numpy.load_file(tmp_path / "run")["\x1b[2J"] == -1
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_dump_of_strings_alone(sess, tmp_path):
    debug.dump(sess, hilt.constant(b"a\0", name="word"), None, tmp_path / "run")
    assert {key: own.item() for key, own in debug.load_dump(tmp_path / "run").items()} == {"word:0": b"a\0"}


def test_a_failed_dump_leaves_the_older_file(sess, tmp_path):
    (tmp_path / "run").write_text("older")
    with pytest.raises(InvalidArgumentError):
        debug.dump(sess, hilt.placeholder(hilt.float32) + 1, None, tmp_path / "run")
    with pytest.raises(NotFoundError):
        debug.dump(sess, hilt.constant(1), None, tmp_path / "absent" / "run")
    assert ((tmp_path / "run").read_text(), sess.stats().live_handles) == ("older", 0)


@pytest.mark.parametrize(
    ("manifest", "error"),
    [
        ("{", DataLossError),
        ("[]", DataLossError),
        ('{"format": 1, "tensors": [{"name": "a", "key": "b"}]}', DataLossError),
        ('{"format": 1, "tensors": [{"name": "a", "strings": ["!"], "shape": []}]}', DataLossError),
        ('{"format": 2}', UnimplementedError),
    ],
)
def test_a_damaged_dump_is_refused(tmp_path, manifest, error):
    safetensors.numpy.save_file({"a": np.ones(1)}, tmp_path / "run", {"hilt.dump": manifest})
    with pytest.raises(error, match="run"):
        debug.load_dump(tmp_path / "run")


def test_a_fused_kernel_has_its_nodes_names(sess, device, tmp_path):
    x = hilt.placeholder(hilt.float32, [64, 64])
    y = hilt.tanh(hilt.add(hilt.square(x, name="first"), x, name="second"), name="third")
    timed = debug.profile(sess, hilt.matmul(y, y, name="product"), {x: data((64, 64))})
    kernels = {row.nodes: (row.bytes_written, row.calls, row.device) for row in timed.rows}
    expected = (64 * 64 * 4, 1, f"{device}:0")
    assert kernels == {("first", "second", "third"): expected, ("product",): expected}
    assert timed.seconds == pytest.approx(sum(row.seconds for row in timed.rows))
    assert "first second third" in timed.table()
    timed.save_trace(tmp_path / "trace.json")
    first, second = [
        e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"
    ]
    assert (first["name"], second["name"]) == ("first + second + third", "product")
    assert first["ts"] + first["dur"] == pytest.approx(second["ts"])


def test_a_profile_counts_a_loop_and_has_the_effects_of_one_run_at_most(sess):
    queue, v = hilt.FIFOQueue(3, hilt.float32, [[100]]), hilt.Variable(hilt.zeros([100]))
    sess.run([v.initializer, queue.enqueue_many([hilt.ones([3, 100])])])
    _, y = hilt.while_loop(lambda i, _: i < 7, lambda i, x: [i + 1, hilt.sin(x)], [0, queue.dequeue()])
    timed = debug.profile(sess, v.assign_add(y))
    assert [row.calls for row in timed.rows if "Sin" in row.op_types] == [7]
    assert (sess.run(v).any(), sess.run(queue.size())) == (False, 2)


def test_debugging_leaves_a_seeded_sequence_where_it_was(sess, tmp_path):
    drawn = hilt.random.normal([3], seed=1)
    (
        debug.profile(sess, drawn),
        debug.first_nonfinite(sess, drawn),
        debug.dump(sess, drawn, None, tmp_path / "run"),
    )
    np.testing.assert_array_equal(sess.run(drawn), hilt.Session(sess.graph).run(drawn))
