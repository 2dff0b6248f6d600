from pathlib import Path

import node_suite
import numpy as np
import onnx
import pytest
from node_suite import cases, reason, results
from onnx_oracle import declare, model, node, run_onnxruntime

from hilt import onnx_backend
from hilt.errors import InvalidArgumentError, UnimplementedError


def inexact(why):
    found = [case for name, case in cases().items() if reason(name) == why]
    assert found
    return found


def test_every_case_passes_or_is_refused_and_the_manual_says_so():
    outcomes = {name: node_suite.outcome(case, "cpu") for name, case in cases().items()}
    assert {
        name: text
        for name, text in outcomes.items()
        if text not in ("passed", "unimplemented") and not reason(name)
    } == {}
    assert list(outcomes.values()).count("passed") >= 2150
    assert Path(__file__).parents[2].joinpath("docs/onnx-operators.md").read_text() == node_suite.page(
        outcomes
    )


def test_the_cases_that_differ_by_rounding():
    for case in inexact(node_suite.LAST_BIT):
        for (actual,), (expected,) in results(case, "cpu"):
            assert actual.dtype == expected.dtype
            np.testing.assert_allclose(
                actual, expected, rtol=0, atol=np.finfo(expected.dtype).eps * np.abs(expected).max()
            )


def test_the_cases_whose_formula_rounds():
    for case in inexact(node_suite.FORMULA):
        for (actual,), (expected,) in results(case, "cpu"):
            eps = np.finfo(expected.dtype).eps
            np.testing.assert_allclose(actual, expected, rtol=eps, atol=eps)


def test_the_cases_that_draw():
    for case in inexact(node_suite.DRAWS):
        prepared, (given, wanted) = onnx_backend.prepare(case.model), case.data_sets[0]
        draws = [prepared.run(given) for _ in range(2000)]
        values = np.array([draw[0] for draw in draws])
        assert (values.dtype, values.shape[1:]) == (wanted[0].dtype, wanted[0].shape)
        chance, size = (
            (given[0], 1) if "bernoulli" in case.name else (1 - given[1], given[0] / (1 - given[1]))
        )
        if "expanded" in case.name:  # ONNX's function body for Bernoulli tests `draw > chance`.
            chance = 1 - chance
        np.testing.assert_allclose((values != 0).mean(0), chance, atol=0.08)
        np.testing.assert_allclose(values, (values != 0) * size, rtol=1e-6)
        assert all(np.array_equal(mask, draw[0] != 0) for draw in draws for mask in draw[1:])


def test_the_interface():
    proto = model([node("Sub", "a b", "c")], [declare("a"), declare("b")], [declare("c")])
    feeds = {"b": np.float32([1]), "a": np.float32([3, 4])}
    assert onnx_backend.run_model(proto, feeds)["c"].tolist() == run_onnxruntime(proto, feeds)[0].tolist()
    assert onnx_backend.run_node(proto.graph.node[0], list(feeds.values()), "WGPU")[0].tolist() == [-2, -3]
    assert [onnx_backend.supports_device(name) for name in ("CPU", "CUDA:99", "other")] == [
        True,
        False,
        False,
    ]
    assert issubclass(onnx_backend.Backend, onnx.backend.base.Backend) and onnx_backend.is_compatible(proto)
    with pytest.raises(InvalidArgumentError, match="expected 2 inputs"):
        onnx_backend.prepare(proto).run([feeds["a"]])
    with pytest.raises(UnimplementedError, match="threads"):
        onnx_backend.prepare(proto, threads=2)
