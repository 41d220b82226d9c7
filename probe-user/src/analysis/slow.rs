//! Where a slow call's time went.

use crate::model::{Activity, MethodId, Profile, SlowCall, State, Times};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// Each part with its name.
pub fn parts(times: Times) -> [(&'static str, u64); 5] {
    [
        ("CPU", times.cpu_ns),
        ("run queue", times.run_queue_ns),
        ("lock", times.lock_ns),
        ("safepoint", times.safepoint_ns),
        ("sleep or I/O", times.other_wait_ns),
    ]
}

/// The largest part.
pub fn cause(times: Times) -> (&'static str, u64) {
    parts(times).into_iter().max_by_key(|&(_, ns)| ns).unwrap_or_default()
}

#[derive(Clone, Copy)]
pub enum Step<'a> {
    Method(MethodId),
    /// What the thread was doing in the method above, unless it was running.
    Activity(&'a Activity),
}

pub struct Branch<'a> {
    pub step: Step<'a>,
    pub ns: u64,
    /// Longest first.
    pub children: Vec<usize>,
}

/// The first branch is the call itself.
pub fn tree<'a>(profile: &Profile, call: &'a SlowCall) -> Vec<Branch<'a>> {
    let mut branches =
        vec![Branch { step: Step::Method(call.method), ns: call.times.wall_ns(), children: Vec::new() }];
    let mut ids = FxHashMap::default();
    let own_depth = profile.stack(call.stack).filter(|frame| frame.method == call.method).count();
    for (activity, ns) in &call.activities {
        let mut methods: Vec<_> = profile.stack(activity.stack).map(|frame| frame.method).collect();
        methods.reverse();
        let own = methods
            .iter()
            .enumerate()
            .filter(|&(_, &method)| method == call.method)
            .nth(own_depth.saturating_sub(1));
        let below = own.map_or(&[][..], |(index, _)| &methods[index + 1..]);
        let leaf = (activity.state != State::Running || own.is_none()).then_some(Step::Activity(activity));
        let mut at = 0;
        for step in below.iter().map(|&method| Step::Method(method)).chain(leaf) {
            // Waits that differ only in the lines of their stacks are one.
            let identity = match step {
                Step::Method(method) => Ok(method),
                Step::Activity(doing) => Err((
                    doing.state,
                    &doing.subject,
                    doing.holder,
                    profile.application_method(doing.holder_stack),
                )),
            };
            at = *ids.entry((at, identity)).or_insert_with(|| {
                let new = branches.len();
                branches.push(Branch { step, ns: 0, children: Vec::new() });
                branches[at].children.push(new);
                new
            });
            branches[at].ns = branches[at].ns.saturating_add(*ns);
        }
    }
    for index in 0..branches.len() {
        let mut children = std::mem::take(&mut branches[index].children);
        children.sort_by_key(|&child| Reverse(branches[child].ns));
        branches[index].children = children;
    }
    branches
}
