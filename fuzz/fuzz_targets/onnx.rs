//! An ONNX model is refused with a typed error, or is planned and run without a fault.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // It starts with its version, so that it is not taken for TensorFlow's.
    hilt_fuzz::load_and_run(&[&[0x08, 8], bytes].concat());
});
