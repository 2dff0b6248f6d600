//! What every other Hilt crate shares: tensors, the primitives that all ops are written in, and the
//! interface of a back end. `unsafe` is confined to tensors' memory and the fork hook.

mod backend;
mod buffer;
mod cancel;
mod device;
mod dim;
mod dtype;
mod error;
mod fact;
mod file;
mod format;
mod layout;
mod list;
mod maps;
mod pool;
pub mod prim;
pub mod process;
mod recent;
pub mod schedule;
mod slab;
mod target;
mod tensor;
mod traffic;

pub use backend::{Backend, DeviceMemory, Executable, LaunchError, SideTask};
pub use buffer::{Buffer, Element, Object};
pub use cancel::Cancel;
pub use device::{Device, DeviceKind};
pub use dim::{Dim, Dims, Symbol, UNKNOWN};
pub use dtype::{DType, Scalar};
pub use error::{Error, ErrorKind, Result};
pub use fact::Fact;
pub use file::replace_file;
pub use format::{Coded, Format, Quantization};
pub use layout::{Layout, MAX_RANK, Shape, Strides, checked_len};
pub use list::List;
pub use maps::Maps;
pub use pool::{Pool, Recycler};
pub use prim::Prim;
pub use process::lock;
pub use recent::Recent;
pub use target::{Packed, Primitives, StackSize, Target, Wanted};
pub use tensor::{Tensor, TensorKey, Tensors, WeakTensor};
pub use traffic::{Counter, Traffic};
