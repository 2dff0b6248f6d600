//! The right operand of a product, and its packed form: panels of a tile's width, each row after row and
//! padded with zeros.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use hilt_core::{Buffer, DType, Layout, Prim, Result, Tensor, lock};
use rten_simd::Isa;
use rten_simd::ops::BitOps;
use rustc_hash::{FxHashMap, FxHasher};

use super::{MAX_DEPTH, blocks};
use crate::simd::{InstructionSet, SimdFn};

/// A view of `groups` matrices.
#[derive(Clone)]
pub(crate) struct Weights {
    /// The rows, merged. A convolution's run over its taps and then its input channels.
    pub rows: Layout,
    /// The columns of one group. Those of the next follow them.
    pub columns: usize,
    pub column_stride: isize,
    pub groups: usize,
}

impl Weights {
    /// The second operand of `prim`, or for a batched product one matrix of it.
    pub fn of(prim: &Prim, layout: &Layout) -> Weights {
        let rank = layout.rank();
        let (rows, column, groups) = match prim {
            Prim::Conv(conv, _) => (layout.select((2..rank).chain([1])), 0, conv.groups),
            _ => (layout.select([rank - 2]), rank - 1, 1),
        };
        let columns = layout.shape[column] / groups;
        Weights { rows: rows.merged(), columns, column_stride: layout.strides[column], groups }
    }

    /// The elements in one packed group.
    pub fn packed_len(&self, width: usize) -> usize {
        self.columns.next_multiple_of(width) * self.rows.len()
    }

    /// Packs at most [`MAX_DEPTH`] `rows` of `columns` into panels that start `panel` elements apart.
    ///
    /// # Safety
    /// `source` must be the first element of this view, and `target` must have room.
    pub unsafe fn pack(
        &self,
        isa: InstructionSet,
        source: *const f32,
        rows: Range<usize>,
        columns: Range<usize>,
        target: *mut f32,
        panel: usize,
    ) {
        let mut positions = [0; MAX_DEPTH];
        let positions = &mut positions[..rows.len()];
        positions.iter_mut().zip(rows).for_each(|(position, row)| *position = self.rows.position(row));
        let stride = self.column_stride;
        let source = source.wrapping_offset(columns.start as isize * stride);
        // SAFETY: the caller's contract.
        unsafe {
            isa.compile::<Pack>()(&Pack { source, positions, columns: columns.len(), stride, target, panel })
        }
    }
}

struct Pack {
    source: *const f32,
    positions: *const [isize],
    columns: usize,
    stride: isize,
    target: *mut f32,
    panel: usize,
}

impl SimdFn for Pack {
    type Args = Pack;
    type Output = ();

    #[inline(always)]
    unsafe fn call<I: Isa>(isa: I, &Pack { source, positions, columns, stride, target, panel }: &Pack) {
        let width = 2 * isa.f32().len();
        let copied = if stride == 1 { columns / width } else { 0 };
        // SAFETY: as for `Weights::pack`.
        unsafe {
            for (row, &position) in (*positions).iter().enumerate() {
                for index in 0..copied {
                    let target = target.add(index * panel + row * width);
                    source.offset(position).add(index * width).copy_to_nonoverlapping(target, width);
                }
            }
            for index in copied..columns.div_ceil(width) {
                let count = width.min(columns - index * width);
                // Columns may be far apart and share few cache sets, so each line is used up at once.
                for (block, positions) in (*positions).chunks(16).enumerate() {
                    let target = target.add(index * panel + block * 16 * width);
                    if count < width {
                        target.write_bytes(0, positions.len() * width);
                    }
                    for column in 0..count {
                        let source = source.wrapping_offset((index * width + column) as isize * stride);
                        for (row, &position) in positions.iter().enumerate() {
                            target.add(row * width + column).write(source.wrapping_offset(position).read());
                        }
                    }
                }
            }
        }
    }
}

/// Packs constant weights for good, unless their panels would be mostly padding.
pub(crate) fn prepack(isa: InstructionSet, prim: &Prim, tensor: &Tensor) -> Result<Option<Tensor>> {
    let rank = match prim {
        Prim::Conv(conv, _) => conv.strides.len() + 2,
        _ => 2,
    };
    if !matches!(tensor.dtype(), DType::F32 | DType::I8)
        || tensor.shape().len() != rank
        || tensor.layout().is_empty()
    {
        return Ok(None);
    }
    let packed = |buffer| {
        let layout = Layout { strides: vec![0; rank].into(), ..Layout::dense(tensor.shape()) };
        // SAFETY: the buffer is initialised, and the layout reaches only its first element.
        Ok(Some(unsafe { Tensor::from_buffer(tensor.dtype(), layout, share(buffer)) }))
    };
    if let (DType::I8, &[depth, columns], &[down, across]) =
        (tensor.dtype(), tensor.shape(), &tensor.layout().strides[..])
    {
        // SAFETY: that is the tensor's layout.
        return packed(unsafe {
            super::bytes::pack(tensor.as_ptr().cast(), [down, across], depth, 0..columns)?
        });
    }
    if matches!(prim, Prim::Conv(conv, _) if conv.is_depthwise(tensor.shape())) {
        // Its kernel takes them as any other operand, with the channels last.
        let dense = tensor.view(tensor.layout().select((1..rank).chain([0]))).copy()?;
        return Ok(Some(dense.view(dense.layout().select([rank - 1].into_iter().chain(0..rank - 1)))));
    }
    let weights = Weights::of(prim, tensor.layout());
    let (width, depth) = (2 * isa.registers().0, weights.rows.len());
    if weights.columns < width / 4 {
        return Ok(None);
    }
    let group_len = weights.packed_len(width);
    let buffer = Buffer::allocate(weights.groups * group_len * 4, None)?;
    for group in 0..weights.groups {
        for rows in blocks(depth, MAX_DEPTH) {
            let columns = group * weights.columns..(group + 1) * weights.columns;
            // SAFETY: together these blocks fill the buffer exactly.
            unsafe {
                let target = buffer.as_ptr().cast::<f32>().add(group * group_len + rows.start * width);
                weights.pack(isa, tensor.as_ptr().cast(), rows, columns, target, depth * width);
            }
        }
    }
    packed(buffer)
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
