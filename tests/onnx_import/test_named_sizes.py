"""Sizes that a file names, and what the compiler makes of them."""

import numpy as np
import pytest
import tiny_decoder
from onnx import parser
from onnx_oracle import load, onnxruntime_session
from samples import uniform
from tiny_decoder import EMPTY, STATE, feeds

import hilt
import hilt.debug


def parsed(text):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> model {text}')


def check(proto, sess, *shapes):
    given = {info.name: uniform(shape) for info, shape in zip(proto.graph.input, shapes, strict=True)}
    results = sess.run([output.name for output in proto.graph.output], given)
    for actual, wanted in zip(results, onnxruntime_session(proto).run(None, given), strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.parametrize(("name", "meant"), [("n", 3), ("n + 1", 4), ("n + n", 6)])
def test_a_name_that_turns_out_wrong_changes_no_result(name, meant):
    proto = parsed("""(float[n] a, float[n] b) => (int64[1] length, float[?] both, bool[1] same) {
        both = Concat <axis = 0> (a, b) length = Shape (both)
        sa = Shape (a) sb = Shape (b) same = Equal (sa, sb)
    }""")
    proto.graph.input[1].type.tensor_type.shape.dim[0].dim_param = name
    sess = hilt.Session(load(proto))
    for a, b in [(3, meant), (2, 3), (3, 6), (5, 1), (0, 0), (4, 4)]:
        check(proto, sess, [a], [b])
    assert sess.stats().plans_built == 2


def test_a_size_of_zero_in_a_reshape_still_copies_the_inputs():
    proto = parsed("""(float[a, 4, b] x, float[c] y) => (float[?, ?, ?] z) <int64[2] rest = {-1, 2}> {
        first = Shape (y) sizes = Concat <axis = 0> (first, rest) z = Reshape (x, sizes)
    }""")
    sess = hilt.Session(load(proto))
    for shapes in [([3, 4, 2], [6]), ([3, 4, 2], [0]), ([5, 4, 1], [2])]:
        check(proto, sess, *shapes)


def test_a_token_prepares_only_what_reads_the_caches_length():
    sess = hilt.Session(load(tiny_decoder.model()))
    stream, prepared = sess.stream("logits", state=STATE, initial=EMPTY), []
    for seen, tokens in [(0, [1] * 40), *((seen, [2]) for seen in range(40, 45))]:
        before = sess.stats().kernels_prepared
        stream.step(feeds(seen, tokens))
        prepared.append(sess.stats().kernels_prepared - before)
    # Two appends, the mask's positions and their comparison, and attention.
    assert prepared[1] > 12 and prepared[2:] == [5] * 4
    assert sess.stats().plans_built == 1


@pytest.mark.parametrize("index", [np.s_[:, -1], np.s_[0, -1, :], np.s_[:, -1:], np.s_[..., 4, :]], ids=str)
def test_only_the_selected_logits_are_computed(index):
    proto, given = tiny_decoder.model(), feeds(0, list(range(9))) | EMPTY
    graph = load(proto)
    with graph.as_default():
        part = graph.outputs["logits"][index]
    sess = hilt.Session(graph)
    wanted = onnxruntime_session(proto).run(["logits"], given)[0][index]
    np.testing.assert_allclose(sess.run(part, given), wanted, rtol=1e-4, atol=1e-4 * np.abs(wanted).max())
    products = [
        each.result for each in hilt.debug.explain(sess, part, given).kernels if "matmul" in each.name
    ]
    # The queries, keys and values are one product, which the caches need for every token.
    assert products == ["float32[1, 9, 128]", "float32[1, 1, 64]", "float32[1, 1, 50]"]


@pytest.mark.parametrize(
    ("nodes", "good", "bad"),
    [
        ("n = Shape (x) m = Sub (n, five) t = ConstantOfShape (m)", 7, 2),
        ("r = Unsqueeze (x, axes) w = ConstantOfShape (kernel) t = Conv (r, w)", 7, 1),
    ],
)
def test_a_tensor_that_is_only_measured_must_be_possible(nodes, good, bad):
    constants = "<int64[1] five = {5}, int64[2] axes = {0, 1}, int64[3] kernel = {1, 1, 5}>"
    proto = parsed(f"(float[n] x) => (int64[?] y) {constants} {{ {nodes} y = Shape (t) }}")
    with hilt.Session(load(proto)) as sess:
        check(proto, sess, [good])
        with pytest.raises(hilt.errors.InvalidArgumentError):
            sess.run("y", {"x": uniform([bad])})


@pytest.mark.parametrize("order", [[1, 50], [50, 1, 50]])
def test_a_run_that_breaks_a_name_slows_no_other(order):
    proto = parsed("""(float[n, 2] x, float[n, 2] p) => (float[2] y)
        <int64 last = {-1}, float[2, 2] w = {1, 2, 3, 4}> {
        h = MatMul (x, w) a = Add (h, p) y = Gather (a, last)
    }""")
    with hilt.Session(load(proto)) as sess:
        for rows in order:
            given = {"x": uniform([50, 2]), "p": uniform([rows, 2])}
            sess.run("y", given)
        assert [kernel.result for kernel in hilt.debug.explain(sess, "y", given).kernels] == ["float32[1, 2]"]


def test_heads_that_cannot_be_repeated_so_are_an_error():
    with hilt.Graph().as_default() as graph:
        queries, keys = (hilt.placeholder("float32", [1, heads, None, 8]) for heads in (4, 2))
        length = hilt.placeholder("int32", [])
        spread = hilt.broadcast_to(keys[:, :, None], [1, 2, 2, hilt.shape(keys)[2], 8])
        repeated = hilt.reshape(spread, [1, 4, length, 8])
        y = hilt.nn.softmax(queries @ hilt.transpose(repeated, [0, 1, 3, 2])) @ repeated
    given = {queries: uniform([1, 4, 3, 8]), keys: uniform([1, 2, 5, 8])}
    with hilt.Session(graph) as sess:
        assert sess.run(y, given | {length: 5}).shape == (1, 4, 3, 8)
        with pytest.raises(hilt.errors.InvalidArgumentError, match="reshape"):
            sess.run(y, given | {length: 99})
