//! The native module behind Hilt's Python API
