//! The string form of a tensor handle.

use std::fmt;
use std::str::FromStr;

use hilt_core::{Device, Error, Result, ensure, error};

use crate::{ResourceHandle, ResourceType};

/// `op;id;device`: names a tensor that a session holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HandleName {
    /// What produced the tensor. It may hold `;`, so the string is read from the right.
    pub op: String,
    /// Unique across sessions and processes.
    pub id: u128,
    /// Where the tensor is.
    pub device: Device,
}

impl HandleName {
    /// The name in a resource handle, once its type and container are checked.
    pub fn from_resource(handle: &ResourceHandle) -> Result<HandleName> {
        let expected = ResourceType::TENSOR;
        handle.check_type(expected)?;
        let container = &handle.container;
        ensure!(
            container == expected.name,
            "expected a handle in container {:?}, but got {container:?}",
            expected.name
        );
        let name: HandleName = handle.name.parse()?;
        let device = &handle.device;
        ensure!(
            device.parse().ok() == Some(name.device),
            "expected a handle on {}, but got {device:?}",
            name.device
        );
        Ok(name)
    }

    /// The resource handle with this name and no description of the tensor.
    pub fn to_resource(&self) -> ResourceHandle {
        ResourceHandle {
            device: self.device.to_string(),
            container: ResourceType::TENSOR.name.into(),
            name: self.to_string(),
            hash_code: ResourceType::TENSOR.hash,
            maybe_type_name: ResourceType::TENSOR.name.into(),
            dtypes_and_shapes: Vec::new(),
        }
    }
}

impl fmt::Display for HandleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{};{};{}", self.op, self.id, self.device)
    }
}

impl FromStr for HandleName {
    type Err = Error;

    fn from_str(text: &str) -> Result<HandleName> {
        let parse = || {
            let (rest, device) = text.rsplit_once(';')?;
            let (op, id) = rest.rsplit_once(';')?;
            let id = id.parse().ok().filter(|_| id.bytes().all(|byte| byte.is_ascii_digit()))?;
            Some(HandleName { op: op.into(), id, device: device.parse().ok()? })
        };
        parse().ok_or_else(|| {
            let shown: String = text.chars().take(200).collect();
            error!(InvalidArgument, "malformed handle string: expected \"op;id;device\", but got {shown:?}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_op_may_hold_semicolons() {
        let name = HandleName { op: "a;7;b".into(), id: u128::MAX, device: Device::CPU };
        assert_eq!(name.to_string().parse::<HandleName>().unwrap(), name);
        assert_eq!(HandleName::from_resource(&name.to_resource()).unwrap(), name);
    }

    #[test]
    fn malformed_strings_are_refused() {
        for text in ["", "a;1", "a;;cpu", "a;+1;cpu", "a;-1;cpu", "a;1;", "a;1;disk"] {
            assert!(text.parse::<HandleName>().is_err(), "{text}");
        }
    }
}
