//! The memory that packed weights stay in: once for equal contents, and in huge pages.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use hilt_core::{Buffer, Result, lock};
use rustc_hash::{FxHashMap, FxHasher};

fn bytes(buffer: &Buffer) -> &[u8] {
    // SAFETY: packing initialises the whole buffer.
    unsafe { std::slice::from_raw_parts(buffer.as_ptr(), buffer.bytes()) }
}

/// A buffer with the contents of `packed`. If one is already in use, it is that, so that plans and sessions hold
/// weights once.
pub(super) fn keep(packed: Arc<Buffer>) -> Result<Arc<Buffer>> {
    static IN_USE: LazyLock<Mutex<FxHashMap<u64, Weak<Buffer>>>> = LazyLock::new(Mutex::default);
    // A sample is enough for a key: a collision only costs the sharing.
    let mut hasher = FxHasher::default();
    packed.bytes().hash(&mut hasher);
    bytes(&packed).chunks(64).step_by(packed.bytes() / 4096 + 1).for_each(|chunk| hasher.write(chunk));
    let known = lock(&IN_USE).get(&hasher.finish()).and_then(Weak::upgrade);
    if let Some(known) = known.filter(|known| bytes(known) == bytes(&packed)) {
        return Ok(known);
    }
    let kept = Buffer::in_slab(bytes(&packed))?.map_or(packed, Arc::new);
    let mut in_use = lock(&IN_USE);
    if in_use.len() == in_use.capacity() {
        in_use.retain(|_, known| known.strong_count() > 0);
    }
    in_use.insert(hasher.finish(), Arc::downgrade(&kept));
    Ok(kept)
}
