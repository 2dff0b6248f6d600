//! Every spelling of an accepted device name names the same device.

#![no_main]

use hilt_core::Device;

libfuzzer_sys::fuzz_target!(|name: &str| {
    let device = name.parse::<Device>().ok();
    assert_eq!(name.to_ascii_lowercase().parse().ok(), device);
    if let Some(device) = device {
        assert_eq!(device.to_string().parse().ok(), Some(device));
        assert_eq!(device.short_name().parse().ok(), Some(device));
    }
});
