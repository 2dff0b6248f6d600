"""What the node suite does not ask of `hilt.onnx_backend`."""

import numpy as np
import pytest
from onnx import helper

from hilt import onnx_backend
from hilt.errors import InvalidArgumentError


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_a_bare_array_is_one_input(dtype):
    x = np.array([[-1, 2]], dtype)
    assert onnx_backend.run_node(helper.make_node("Relu", ["x"], ["y"]), x)[0].tolist() == [[0, 2]]
    with pytest.raises(InvalidArgumentError, match="expected 2 inputs"):
        onnx_backend.run_node(helper.make_node("Add", ["a", "b"], ["y"]), x.T)
