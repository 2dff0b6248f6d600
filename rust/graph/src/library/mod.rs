//! Operations that are compositions of primitives, as methods of [`Val`](crate::Val). TensorFlow's ops and
//! the importers' are both written in these.

mod axes;
mod einsum;
mod fourier;
mod functions;
mod indexing;
mod math;
mod random;
mod sequential;
mod shaping;
mod windows;

pub use axes::{axes, axis, inverse};
pub use einsum::einsum;
pub use fourier::Complex;
pub use random::Draw;
pub use sequential::{overlap, unique};
pub use shaping::PadMode;
pub use windows::Pooling;
