//! Gives the outermost traced methods their real callers.

use super::{Analysis, Edge, Total};
use crate::model::Cpu;

impl Analysis<'_> {
    /// Splits each edge that has no caller by the callers that were seen. What was not seen stays on it.
    pub(super) fn split_entries(&mut self) {
        let profile = self.profile;
        let mut found = Vec::new();
        for edge in self.edges.iter_mut().filter(|edge| edge.caller.is_none() && edge.calls.is_some()) {
            let entries = || profile.entries.range((edge.callee, None)..=(edge.callee, Some(u32::MAX)));
            let seen: u64 = entries().map(|(_, entry)| entry.calls).sum();
            let (exact, callee) = (edge.exact && Some(seen) == edge.calls, edge.callee);
            if entries().all(|((_, caller), _)| caller.is_none()) {
                continue;
            }
            for (caller, entry) in entries().filter_map(|(&(_, caller), entry)| Some((caller?, entry))) {
                let total = Total { cpu: entry.cpu, off_cpu_ns: 0 };
                found.push(Edge {
                    caller: Some(caller),
                    callee,
                    calls: Some(entry.calls),
                    total,
                    has_wall: false,
                    exact,
                });
                edge.calls = edge.calls.map(|calls| calls.saturating_sub(entry.calls));
                edge.total.cpu = Cpu { ns: (edge.total.cpu.ns - entry.cpu.ns).max(0.0), ..edge.total.cpu };
                // A woven caller was already running when tracing began, and has no context to hold this time.
                if profile.methods[caller as usize].traced && caller != callee {
                    self.methods[caller as usize].total += total;
                    self.methods[caller as usize].has_times = true;
                }
            }
            (edge.exact, edge.has_wall) = (exact, false);
        }
        self.edges.retain(|edge| edge.caller.is_some() || edge.has_wall || edge.calls != Some(0));
        self.edges.extend(found);

        // Such a woven caller may have called the same method from a later, traced call too.
        self.edges.sort_by_key(|edge| (edge.caller, edge.callee));
        self.edges.dedup_by(|later, kept| {
            let is_same = (later.caller, later.callee) == (kept.caller, kept.callee);
            if is_same {
                kept.calls = kept.calls.zip(later.calls).map(|(a, b)| a.saturating_add(b));
                kept.total += later.total;
                (kept.exact, kept.has_wall) = (kept.exact && later.exact, false);
            }
            is_same
        });
    }
}
