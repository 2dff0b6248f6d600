//! Constant weights, packed once for good.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use hilt_core::schedule::{Launch, Operand};
use hilt_core::{Buffer, DType, Layout, Packed, Prim, Result, Shape, Tensor, error, lock};
use rustc_hash::{FxHashMap, FxHasher};

use super::{MAX_DEPTH, Weights, blocks, bytes};
use crate::simd::InstructionSet;

/// All that decides where an element of the weights is.
#[derive(PartialEq)]
struct Form {
    isa: InstructionSet,
    dtypes: [DType; 2],
    /// The groups, and the rows and the columns of one.
    sizes: [usize; 3],
}

impl Form {
    fn new(isa: InstructionSet, prim: &Prim, dtypes: [DType; 2], shape: &[usize]) -> Form {
        let weights = Weights::of(prim, &Layout::dense(shape));
        Form { isa, dtypes, sizes: [weights.groups, weights.rows.len(), weights.columns] }
    }
}

/// The contents of the CPU's [`Packed`].
struct Panels {
    form: Form,
    buffer: Arc<Buffer>,
}

/// The memory of the weights of `launch`, which are `packed`, or an error unless they were packed for it.
pub(crate) fn panels_of(isa: InstructionSet, launch: &Launch, packed: &Packed) -> Result<Arc<Buffer>> {
    let (x, weights) = (&launch.inputs[0], &launch.inputs[1]);
    let is_one_matrix = matches!(launch.prim, Prim::Conv(_)) || weights.layout.rank() == 2;
    let is_depthwise = matches!(&launch.prim, Prim::Conv(conv) if conv.is_depthwise(&weights.layout.shape));
    let form = Form::new(isa, &launch.prim, [x.dtype, weights.dtype], &weights.layout.shape);
    let panels =
        packed.contents::<Panels>().filter(|panels| panels.form == form && is_one_matrix && !is_depthwise);
    Ok(panels.ok_or_else(|| error!(Internal, "{packed:?} was packed for another kernel"))?.buffer.clone())
}

/// See [`hilt_core::Target::pack`]. Weights whose panels would be mostly padding stay as they are.
pub(crate) fn pack(isa: InstructionSet, prim: &Prim, x: DType, parts: &[Tensor]) -> Result<Option<Operand>> {
    let (Some(first), width) = (parts.first(), 2 * isa.registers().0) else { return Ok(None) };
    let (rank, dtypes) =
        (if let Prim::Conv(conv) = prim { conv.strides.len() + 2 } else { 2 }, [x, first.dtype()]);
    let is_alike = |part: &Tensor| {
        part.dtype() == first.dtype()
            && part.shape().len() == rank
            && part.shape()[0] == first.shape()[0]
            && !part.layout().is_empty()
    };
    if !parts.iter().all(is_alike) {
        return Ok(None);
    }
    let mut shape: Shape = first.shape().into();
    shape[rank - 1] = parts.iter().map(|part| part.shape()[rank - 1]).sum();
    let fills_panels = parts[..parts.len() - 1].iter().all(|part| part.shape()[1].is_multiple_of(width));
    let buffer = match (prim, dtypes, parts.len()) {
        (Prim::MatMul, [DType::U8, DType::I8], 1) => {
            let strides = [0, 1].map(|axis| first.layout().strides[axis]);
            // SAFETY: these are the tensor's own sizes and strides.
            unsafe { bytes::pack(first.as_ptr().cast(), strides, shape[0], 0..shape[1])? }
        }
        (Prim::Conv(conv), [DType::F32, DType::F32], 1) if conv.is_depthwise(&shape) => {
            // Its kernel takes them as any other operand, with the channels last.
            let dense = first.view(first.layout().select((1..rank).chain([0]))).copy()?;
            return Ok(Some(Operand::constant(
                dense.view(dense.layout().select([rank - 1].into_iter().chain(0..rank - 1))),
            )));
        }
        (_, [DType::F32, DType::F32], count) if count == 1 || (*prim == Prim::MatMul && fills_panels) => {
            if Weights::of(prim, &Layout::dense(&shape)).columns < width / 4 {
                return Ok(None);
            }
            pack_floats(isa, prim, parts, width)?
        }
        _ => return Ok(None),
    };
    let panels = Panels { form: Form::new(isa, prim, dtypes, &shape), buffer: share(buffer) };
    Ok(Some(Operand::packed(Packed::new(first.dtype(), &shape, panels))))
}

/// The panels of each group of each of the `float32` `parts`, one after the other.
fn pack_floats(isa: InstructionSet, prim: &Prim, parts: &[Tensor], width: usize) -> Result<Buffer> {
    let all: Vec<Weights> = parts.iter().map(|part| Weights::of(prim, part.layout())).collect();
    let len: usize = all.iter().map(|weights| weights.groups * weights.packed_len(width)).sum();
    let buffer = Buffer::allocate(len * size_of::<f32>(), None)?;
    let mut target = buffer.as_ptr().cast::<f32>();
    for (weights, part) in all.iter().zip(parts) {
        for group in 0..weights.groups {
            let (depth, columns) =
                (weights.rows.len(), group * weights.columns..(group + 1) * weights.columns);
            for rows in blocks(depth, MAX_DEPTH) {
                let block = target.wrapping_add(rows.start * width);
                // SAFETY: the rows and columns are the part's, and together these blocks fill the buffer exactly.
                unsafe {
                    weights.pack(isa, part.as_ptr().cast(), rows, columns.clone(), block, depth * width)
                };
            }
            target = target.wrapping_add(weights.packed_len(width));
        }
    }
    Ok(buffer)
}

/// An equal buffer that is already in use, if there is one, so that plans and sessions hold weights once.
fn share(buffer: Buffer) -> Arc<Buffer> {
    static IN_USE: LazyLock<Mutex<FxHashMap<u64, Weak<Buffer>>>> = LazyLock::new(Mutex::default);
    fn bytes(buffer: &Buffer) -> &[u8] {
        // SAFETY: packing initialises the whole buffer.
        unsafe { std::slice::from_raw_parts(buffer.as_ptr(), buffer.bytes()) }
    }
    // A sample is enough for a key: a collision only costs the sharing.
    let mut hasher = FxHasher::default();
    buffer.bytes().hash(&mut hasher);
    bytes(&buffer).chunks(64).step_by(buffer.bytes() / 4096 + 1).for_each(|chunk| hasher.write(chunk));
    let in_use = || lock(&IN_USE);
    let known = in_use().get(&hasher.finish()).and_then(Weak::upgrade);
    known.filter(|known| bytes(known) == bytes(&buffer)).unwrap_or_else(|| {
        let (buffer, mut in_use) = (Arc::new(buffer), in_use());
        if in_use.len() == in_use.capacity() {
            in_use.retain(|_, known| known.strong_count() > 0);
        }
        in_use.insert(hasher.finish(), Arc::downgrade(&buffer));
        buffer
    })
}
