"""onnxruntime's quantisers and optimisers, each as a function from one file to another."""

import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType, matmul_bnb4_quantizer, matmul_nbits_quantizer
from onnxruntime.transformers import optimizer


def dynamic(**options):
    # Optimised files lack the types of what `com.microsoft` operators give.
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    return lambda source, target, _: quantization.quantize_dynamic(
        source, target, extra_options=extra, **options
    )


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.left = [feeds]

    def get_next(self):
        return self.left.pop() if self.left else None


def static(form, **options):
    def quantise(source, target, feeds):
        quantization.quantize_static(source, target, _Samples(feeds), QuantFormat[form], **options)

    return quantise


def transformers(heads, width, half=False):
    """Its own fusions. Higher levels first let a session optimise the model, and need PyTorch."""

    def optimise(source, target, _):
        optimised = optimizer.optimize_model(str(source), "bert", heads, width, opt_level=0)
        if half:
            optimised.convert_float_to_float16(keep_io_types=True)
        optimised.save_model_to_file(str(target))

    return optimise


def saved(level):
    def optimise(source, target, _):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
        options.optimized_model_filepath, options.log_severity_level = str(target), 4
        onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])

    return optimise


def blocks(bits, ops=("MatMul",), **options):
    def quantise(source, target, _):
        axes = (("MatMul", 0), ("Gather", 1))
        config = matmul_nbits_quantizer.DefaultWeightOnlyQuantConfig(
            block_size=32, bits=bits, op_types_to_quantize=ops, quant_axes=axes, **options
        )
        quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(onnx.load(source), bits, algo_config=config)
        quantiser.process()
        onnx.save(quantiser.model.model, target)

    return quantise


def bnb4(kind):
    def quantise(source, target, _):
        quantiser = matmul_bnb4_quantizer.MatMulBnb4Quantizer(onnx.load(source), kind, 64)
        quantiser.process()
        onnx.save(quantiser.model.model, target)

    return quantise


# Weights of 7 bits, since onnxruntime's sums of larger ones saturate on a CPU without VNNI.
SIGNED = {"weight_type": QuantType.QInt8, "reduce_range": True}
UNSIGNED = {"activation_type": QuantType.QUInt8, **SIGNED}
