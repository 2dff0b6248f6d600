//! Names for things that live in a session: [`ResourceHandle`] with TensorFlow's wire form, and
//! [`HandleName`], the string form of a tensor handle. Neither owns what it names.

#![forbid(unsafe_code)]

mod name;
mod resource;
mod wire;

pub use name::HandleName;
pub use resource::{DTypeAndShape, ResourceHandle, ResourceType};
