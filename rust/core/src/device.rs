//! Device names.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result, error};

/// A family of devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DeviceKind {
    /// The host's processor.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
    /// A Vulkan, Metal or DX12 adapter.
    Wgpu,
    /// Whichever GPU back end is present.
    Gpu,
}

const KINDS: [(DeviceKind, &str); 4] = [
    (DeviceKind::Cpu, "CPU"),
    (DeviceKind::Cuda, "CUDA"),
    (DeviceKind::Wgpu, "WGPU"),
    (DeviceKind::Gpu, "GPU"),
];

/// Where a tensor lives or an op runs. Displays as TensorFlow's full name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Device {
    /// The family.
    pub kind: DeviceKind,
    /// The number within the family.
    pub index: u16,
}

impl Device {
    /// The first CPU device.
    pub const CPU: Device = Device { kind: DeviceKind::Cpu, index: 0 };

    /// Whether it has memory apart from the host's.
    #[inline]
    pub fn is_gpu(self) -> bool {
        self.kind != DeviceKind::Cpu
    }

    /// The name without job, replica and task: `/device:CPU:0`.
    pub fn short_name(self) -> String {
        format!("/device:{}:{}", KINDS[self.kind as usize].1, self.index)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/job:localhost/replica:0/task:0{}", self.short_name())
    }
}

impl FromStr for Device {
    type Err = Error;

    /// Reads `cpu`, `cpu:1`, `/cpu:1`, `/device:CPU:1` or the full name, in any letter case.
    fn from_str(name: &str) -> Result<Device> {
        let malformed =
            || error!(InvalidArgument, "{name:?} is not a device name such as \"cpu\" or \"cuda:0\"");
        let number = |digits: &str| {
            let plain = digits.bytes().all(|byte| byte.is_ascii_digit());
            digits.parse::<u16>().ok().filter(|_| plain).ok_or_else(malformed)
        };
        let upper = name.to_ascii_uppercase();
        let mut device = None;
        for part in upper.strip_prefix('/').unwrap_or(&upper).split('/') {
            let local = match part.split_once(':') {
                Some(("JOB", job)) if !job.is_empty() => job == "LOCALHOST",
                Some(("REPLICA" | "TASK", index)) => number(index)? == 0,
                _ => {
                    let part = part.strip_prefix("DEVICE:").unwrap_or(part);
                    let (kind, index) = part.split_once(':').unwrap_or((part, "0"));
                    let (kind, _) =
                        KINDS.into_iter().find(|(_, known)| *known == kind).ok_or_else(malformed)?;
                    let index = if index == "*" { 0 } else { number(index)? };
                    if device.replace(Device { kind, index }).is_some() {
                        return Err(malformed());
                    }
                    true
                }
            };
            if !local {
                return Err(error!(Unavailable, "device {name:?} is not on /job:localhost/replica:0/task:0"));
            }
        }
        device.ok_or_else(malformed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn spellings_name_the_same_device() {
        let full = "/job:localhost/replica:0/task:0/device:CPU:1";
        for name in ["cpu:1", "CPU:1", "/cpu:1", "/device:CPU:1", "device:cpu:1", full] {
            assert_eq!(name.parse::<Device>().unwrap().to_string(), full);
        }
        assert_eq!("Cuda".parse::<Device>().unwrap(), Device { kind: DeviceKind::Cuda, index: 0 });
    }

    #[test]
    fn bad_names_are_refused() {
        for name in
            ["", "/", "tpu:0", "cpu:", "cpu:-1", "cpu:+1", "cpu:1:2", "cpu/cpu", "cpu:99999", "/task:0"]
        {
            assert_eq!(name.parse::<Device>().unwrap_err().kind(), ErrorKind::InvalidArgument, "{name}");
        }
        assert_eq!("/job:ps/cpu:0".parse::<Device>().unwrap_err().kind(), ErrorKind::Unavailable);
    }
}
