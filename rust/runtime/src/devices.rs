//! The devices that exist, and those that a session has used.

use std::collections::BTreeSet;
use std::sync::Mutex;

use hilt_core::{Device, DeviceKind, Result, ensure};

use crate::lock;

/// The devices of this machine. Further logical CPU devices appear in a session when it is asked for one.
pub fn list_devices() -> Vec<Device> {
    vec![Device::CPU]
}

pub(crate) struct Devices(Mutex<BTreeSet<Device>>);

impl Devices {
    pub fn new() -> Devices {
        Devices(Mutex::new(list_devices().into_iter().collect()))
    }

    pub fn open(&self, device: Device) -> Result<Device> {
        let name = device.short_name();
        ensure!(
            device.kind == DeviceKind::Cpu,
            Unavailable,
            "there is no device {name}: this version of Hilt has only a CPU back end"
        );
        lock(&self.0).insert(device);
        Ok(device)
    }

    pub fn list(&self) -> Vec<Device> {
        lock(&self.0).iter().copied().collect()
    }
}
