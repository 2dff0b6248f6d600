//! The compiler on traces that are made by hand, with no graph and no session.

mod binding;
mod equivalence;
mod harness;
mod passes;
