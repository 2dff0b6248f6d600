//! Which of the standard operators take the [small types](hilt_core::DType::is_small).

use hilt_core::{Result, error};

use super::Site;

/// Those that convert or test them, and those that only move or count elements. Many others begin with a cast,
/// and so would compute something that ONNX does not define.
const TAKERS: &str = "BitCast Cast CastLike DequantizeLinear QuantizeLinear QLinearMatMul IsInf IsNaN Dropout \
    Identity Shape Size Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Concat Split Slice Pad \
    CenterCropPad DepthToSpace SpaceToDepth Trilu Where Compress ReverseSequence Gather GatherElements GatherND \
    Scatter ScatterElements ScatterND TensorScatter Optional OptionalGetElement OptionalHasElement \
    SequenceConstruct SequenceInsert SplitToSequence";

/// An error if the operator is given a small type that it does not take.
pub(super) fn check(op_type: &str, site: &Site) -> Result<()> {
    let small = (0..site.inputs.len()).filter_map(|index| site.dtype(index)).find(|&dtype| dtype.is_small());
    match small.filter(|_| !TAKERS.split(' ').any(|name| name == op_type)) {
        Some(dtype) => Err(error!(InvalidType, "{dtype} has no arithmetic; cast it to a wider type")),
        None => Ok(()),
    }
}
