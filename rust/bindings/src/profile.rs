//! A timed run, as plain Python values.

use hilt_runtime::{Kernel, Profile};

/// Each kernel's nodes, by name and type, and its device; and each event's kernel, end in seconds and bytes.
pub(crate) type Timings = (Vec<(Vec<(String, String)>, String)>, Vec<(usize, f64, usize)>);

pub(crate) fn timings(profile: &Profile) -> Timings {
    let describe = |Kernel { nodes, device }: &Kernel| {
        (
            nodes.iter().map(|node| (node.name.to_string(), node.op_type.to_string())).collect(),
            device.short_name(),
        )
    };
    let events = profile.events.iter().map(|&(kernel, end, bytes)| (kernel, end.as_secs_f64(), bytes));
    (profile.kernels.iter().map(describe).collect(), events.collect())
}
