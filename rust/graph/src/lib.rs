//! Named dataflow graphs, and ops written as primitives
