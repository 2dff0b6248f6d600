//! The handle as a value, and the types that it can name.

use std::borrow::Cow;

use hilt_core::{Object, Result, ensure};

/// A kind of resource, identified by the hash of its declared name so that every build agrees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResourceType {
    /// The declared name.
    pub name: &'static str,
    /// The 64-bit FNV-1a hash of the name.
    pub hash: u64,
}

impl ResourceType {
    /// A tensor held by a session.
    pub const TENSOR: ResourceType = ResourceType::named("TensorHandle");

    /// The type declared as `name`.
    pub const fn named(name: &'static str) -> ResourceType {
        let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
        let mut index = 0;
        while index < name.len() {
            hash = (hash ^ name.as_bytes()[index] as u64).wrapping_mul(0x0100_0000_01b3);
            index += 1;
        }
        ResourceType { name, hash }
    }
}

/// The type of one tensor in a resource. Any number is kept as it is, so foreign handles survive a round
/// trip.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DTypeAndShape {
    /// TensorFlow's `DataType` number.
    pub dtype: i32,
    /// The sizes, with -1 for an unknown one; `None` if the rank is unknown.
    pub shape: Option<Vec<i64>>,
}

/// Names a resource, as TensorFlow's `ResourceHandleProto` does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ResourceHandle {
    /// The full name of the device that holds it.
    pub device: String,
    /// The container that it is in.
    pub container: String,
    /// Its name within the container.
    pub name: String,
    /// The [hash](ResourceType::hash) of its type.
    pub hash_code: u64,
    /// The name of its type, for messages only.
    pub maybe_type_name: String,
    /// The tensors that it holds.
    pub dtypes_and_shapes: Vec<DTypeAndShape>,
}

impl ResourceHandle {
    /// An error unless the handle's hash is that of `expected`.
    pub fn check_type(&self, expected: ResourceType) -> Result<()> {
        ensure!(
            self.hash_code == expected.hash,
            "the handle is of the wrong resource type: expected {:?} (hash {}), but got {:?} (hash {})",
            expected.name,
            expected.hash,
            self.maybe_type_name,
            self.hash_code
        );
        Ok(())
    }
}

impl Object for ResourceHandle {
    fn bytes(&self) -> Cow<'_, [u8]> {
        Cow::Owned(self.to_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_match_the_published_fnv_vectors() {
        assert_eq!(ResourceType::named("a").hash, 0xaf63_dc4c_8601_ec8c);
        assert_eq!(ResourceType::named("foobar").hash, 0x8594_4171_f739_67e8);
    }
}
