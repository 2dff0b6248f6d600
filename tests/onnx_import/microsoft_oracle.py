"""Cases of the operators in onnxruntime's own domain."""

import numpy as np
import pytest
from onnx import helper
from onnx_oracle import FED, Case, load, run_hilt, run_onnxruntime

import hilt

DOMAIN = "com.microsoft"


class Vendor(Case):
    """One node of `com.microsoft`, which has a single opset."""

    def __init__(self, op, *operands, oracle=run_onnxruntime, **options):
        operands = (None if x is None else np.asanyarray(x) for x in operands)
        super().__init__(op, *operands, oracle=oracle, **options)

    def opsets(self):
        return [18]

    def build(self, opset, mode, results=None):
        proto, feeds = super().build(opset, mode, results)
        proto.graph.node[0].domain = DOMAIN
        proto.opset_import.append(helper.make_opsetid(DOMAIN, 1))
        return proto, feeds

    def in_onnxruntime(self):
        return run_onnxruntime(*self.build(18, FED))

    def in_hilt(self):
        return run_hilt(*self.build(18, FED))


def giving(compute):
    """An oracle that computes its one result, for what onnxruntime's CPU kernels lack."""
    return lambda proto, feeds: [compute()]


def check_refused(case, cause):
    """The case is invalid in every mode, and the error says why."""
    for mode in case.modes():
        with pytest.raises(hilt.errors.InvalidArgumentError, match=cause):
            run_hilt(*case.build(18, mode))


def check_lacking(case, word):
    proto, feeds = case.build(18, FED)
    [listed] = load(proto).unsupported_ops()
    assert case.op in listed and DOMAIN in listed and word in listed
    with pytest.raises(hilt.errors.UnimplementedError, match=word):
        run_hilt(proto, feeds)
