//! Hilt's CPU back end
