//! An accepted handle string survives the string and wire forms, and any text survives as an op's name.

#![no_main]

use hilt_core::Device;
use hilt_handle::{HandleName, ResourceHandle};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let as_op = HandleName { op: text.into(), id: text.len() as u128, device: Device::CPU };
    for name in text.parse().into_iter().chain([as_op]) {
        assert_eq!(name.to_string().parse::<HandleName>().unwrap(), name);
        let resource = ResourceHandle::from_bytes(&name.to_resource().to_bytes()).unwrap();
        assert_eq!(HandleName::from_resource(&resource).unwrap(), name);
    }
});
