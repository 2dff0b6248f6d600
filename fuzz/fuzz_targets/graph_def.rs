//! A TensorFlow graph is refused with a typed error, or is planned and run without a fault.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if matches!(bytes, [0x0a, ..] | [0x08, 1, 0x12, ..]) {
        hilt_fuzz::load_and_run(bytes);
    }
});
