"""The ops. Each puts its arguments in order and adds one node; what it computes is defined in Rust."""
