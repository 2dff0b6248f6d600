//! Accepted bytes give a handle whose own bytes read back as the same handle.

#![no_main]

use hilt_handle::{HandleName, ResourceHandle};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(handle) = ResourceHandle::from_bytes(bytes) else { return };
    assert_eq!(ResourceHandle::from_bytes(&handle.to_bytes()).unwrap(), handle);
    if let Ok(name) = HandleName::from_resource(&handle) {
        assert_eq!(HandleName::from_resource(&name.to_resource()).unwrap(), name);
    }
});
