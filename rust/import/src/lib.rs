//! Model readers for Hilt
