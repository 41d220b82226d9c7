//! Sums allocations by class, method and thread.

use crate::model::{Allocation, MethodId, Profile};
use std::collections::BTreeMap;

#[derive(Clone, Copy)]
pub struct Allocated<'a> {
    pub bytes: f64,
    pub objects: f64,
    pub samples: u64,
    /// The largest of those that were summed.
    pub typical: &'a Allocation,
}

/// Largest first.
pub fn by<'a, K: Ord>(profile: &'a Profile, key: impl Fn(&'a Allocation) -> K) -> Vec<(K, Allocated<'a>)> {
    let mut sums = BTreeMap::new();
    for typical in profile.allocations.iter().flatten() {
        let sum =
            sums.entry(key(typical)).or_insert(Allocated { bytes: 0.0, objects: 0.0, samples: 0, typical });
        (sum.bytes, sum.objects) = (sum.bytes + typical.bytes, sum.objects + typical.objects);
        sum.samples = sum.samples.saturating_add(typical.samples);
        if typical.bytes > sum.typical.bytes {
            sum.typical = typical;
        }
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_by(|a, b| b.1.bytes.total_cmp(&a.1.bytes));
    sums
}

/// The method that has the `new`.
pub fn allocator(profile: &Profile, allocation: &Allocation) -> Option<MethodId> {
    profile.stack(allocation.stack).next().map(|frame| frame.method)
}
