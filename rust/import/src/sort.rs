//! Putting nodes in an order in which they can be read.

use std::collections::HashMap;

/// `items`, each after those that it `needs`, and otherwise in order. `Err` is an item in a cycle.
pub fn sorted<T: Copy + Eq + std::hash::Hash>(items: &[T], needs: impl Fn(T) -> Vec<T>) -> Result<Vec<T>, T> {
    let (mut order, mut is_done) = (Vec::new(), HashMap::with_capacity(items.len()));
    let mut stack: Vec<(T, bool)> = items.iter().rev().map(|&item| (item, false)).collect();
    while let Some((item, is_ready)) = stack.pop() {
        match is_done.get(&item) {
            Some(true) => continue,
            Some(false) if is_ready => order.push(item),
            Some(false) => return Err(item),
            None => stack.extend(
                [(item, true)].into_iter().chain(needs(item).into_iter().rev().map(|need| (need, false))),
            ),
        }
        is_done.insert(item, is_ready);
    }
    Ok(order)
}
