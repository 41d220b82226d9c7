//! Sums safepoints by their operation.

use crate::model::{Histogram, Safepoint};
use std::{cmp::Reverse, collections::BTreeMap};

#[derive(Default)]
pub struct Operation<'a> {
    pub name: Option<&'a str>,
    pub total_ns: u64,
    /// Exact, with a bucket for each value.
    pub pauses: Histogram,
    pub max_sync_ns: Option<u64>,
}

/// Costliest first.
pub fn by_operation(safepoints: &[Safepoint]) -> Vec<Operation<'_>> {
    let mut operations = BTreeMap::<_, Operation<'_>>::new();
    for safepoint in safepoints {
        let name = safepoint.operation.as_deref();
        let operation = operations.entry(name).or_insert(Operation { name, ..Operation::default() });
        operation.total_ns = operation.total_ns.saturating_add(safepoint.total_ns);
        operation.max_sync_ns = operation.max_sync_ns.max(safepoint.sync_ns);
        operation
            .pauses
            .add(&Histogram { counts: [(safepoint.total_ns, 1)].into(), max_ns: safepoint.total_ns });
    }
    let mut operations: Vec<_> = operations.into_values().collect();
    operations.sort_by_key(|operation| Reverse(operation.total_ns));
    operations
}
