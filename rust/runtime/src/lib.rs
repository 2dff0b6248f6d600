//! Hilt's planner, executor, sessions and streams
