//! Sums waits by their lock and by the code on both sides.

use crate::model::{Activity, MethodId, OpenWait, Profile, State, ThreadId, Wait};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Default)]
pub struct Waited {
    pub count: f64,
    pub ns: f64,
    pub max_ns: u64,
    pub is_estimate: bool,
}

impl Waited {
    fn add(&mut self, wait: &Wait) {
        (self.count, self.ns) = (self.count + wait.count, self.ns + wait.ns);
        (self.max_ns, self.is_estimate) =
            (self.max_ns.max(wait.max_ns), self.is_estimate || wait.is_estimate);
    }
}

pub struct Waits<'a> {
    /// The first frame outside the JDK.
    pub holder: Option<MethodId>,
    pub all: Waited,
    /// The stacks that most of the time was spent at.
    pub typical: &'a Activity,
    pub by_thread: BTreeMap<Option<ThreadId>, Waited>,
}

fn sum(profile: &Profile, is_wanted: impl Fn(State) -> bool) -> Vec<Waits<'_>> {
    let mut groups = BTreeMap::<_, Vec<&Wait>>::new();
    for wait in profile.waits.iter().filter(|wait| is_wanted(wait.activity.state)) {
        let Activity { state, subject, stack, holder_stack, .. } = &wait.activity;
        let [waiter, holder] = [*stack, *holder_stack].map(|stack| profile.application_method(stack));
        groups.entry((waiter, holder, state, subject)).or_default().push(wait);
    }
    let mut sums: Vec<_> = (groups.into_iter())
        .map(|((_, holder, ..), waits)| {
            let (mut all, mut by_thread) = (Waited::default(), BTreeMap::<_, Waited>::new());
            let mut by_stacks = BTreeMap::<_, f64>::new();
            let stacks = |wait: &Wait| (wait.activity.stack, wait.activity.holder_stack);
            for wait in &waits {
                all.add(wait);
                by_thread.entry(wait.thread).or_default().add(wait);
                *by_stacks.entry(stacks(wait)).or_default() += wait.ns;
            }
            let typical = waits.iter().max_by_key(|wait| (by_stacks[&stacks(wait)] as u64, wait.ns as u64));
            Waits { holder, all, typical: &typical.unwrap_or(&waits[0]).activity, by_thread }
        })
        .collect();
    sums.sort_by(|a, b| b.all.ns.total_cmp(&a.all.ns));
    sums
}

/// Ranked by how long the holder's code made others wait in all, and then by their own time.
pub fn contention(profile: &Profile) -> Vec<Waits<'_>> {
    let mut locks = sum(profile, State::is_lock);
    let mut blame = BTreeMap::<_, f64>::new();
    for lock in &locks {
        *blame.entry((lock.holder, &lock.typical.subject)).or_default() += lock.all.ns;
    }
    locks.sort_by(|a, b| {
        blame[&(b.holder, &b.typical.subject)].total_cmp(&blame[&(a.holder, &a.typical.subject)])
    });
    locks
}

/// All other waits, longest first.
pub fn other_waits(profile: &Profile) -> Vec<Waits<'_>> {
    sum(profile, |state| !state.is_lock())
}

pub fn deadlocks(profile: &Profile) -> Vec<Vec<&OpenWait>> {
    let mut deadlocks = BTreeMap::<_, Vec<_>>::new();
    for (deadlock, wait) in profile.open_waits.iter().filter_map(|wait| Some((wait.deadlock?, wait))) {
        deadlocks.entry(deadlock).or_default().push(wait);
    }
    deadlocks.into_values().collect()
}
