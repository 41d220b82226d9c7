//! Threads by where they were started, and by what they ran.

use crate::model::{MethodId, Profile, StackId, ThreadId};
use rustc_hash::FxHashMap;
use std::{cmp::Reverse, collections::BTreeMap};

/// Threads that were started at the same place.
#[derive(Default)]
pub struct Brood {
    /// The first of them.
    pub example: ThreadId,
    pub start: Option<StackId>,
    pub count: u64,
    pub alive: u64,
    pub cpu_ns: u64,
    /// In a family tree: the broods that these started, largest first.
    pub children: Vec<usize>,
}

/// The method and line outside the JDK, or the whole stack if it has none.
fn site(profile: &Profile, start: Option<StackId>) -> Result<(MethodId, Option<u32>), Option<StackId>> {
    profile.application_frame(start).map(|frame| (frame.method, frame.line)).ok_or(start)
}

impl Brood {
    fn add(&mut self, profile: &Profile, id: ThreadId) {
        let thread = &profile.threads[id as usize];
        if self.count == 0 {
            (self.example, self.start) = (id, thread.start);
        }
        (self.count, self.alive) = (self.count + 1, self.alive + u64::from(thread.ended_ns.is_none()));
        self.cpu_ns = self.cpu_ns.saturating_add(thread.times.cpu_ns);
    }

    fn rank(&self) -> impl Ord + use<> {
        Reverse((self.alive, self.count))
    }
}

/// The threads that were started during the run; those with most still alive first.
pub fn by_starting_site(profile: &Profile) -> Vec<Brood> {
    let mut broods = BTreeMap::<_, Brood>::new();
    for (id, thread) in (0..).zip(&profile.threads).filter(|(_, thread)| thread.started_ns.is_some()) {
        broods.entry(site(profile, thread.start)).or_default().add(profile, id);
    }
    let mut broods: Vec<_> = broods.into_values().collect();
    broods.sort_by_key(Brood::rank);
    broods
}

/// The first brood is empty, and its children are the ancestors. Those that start their like are one brood.
pub fn family_tree(profile: &Profile) -> Vec<Brood> {
    let (mut broods, mut ids) = (vec![Brood::default()], FxHashMap::default());
    let mut brood_of = FxHashMap::<ThreadId, usize>::default();
    for (id, thread) in (0..).zip(&profile.threads) {
        let Some(parent) = thread.parent else { continue };
        let add = |broods: &mut Vec<Brood>, to: usize| {
            broods.push(Brood::default());
            let new = broods.len() - 1;
            broods[to].children.push(new);
            new
        };
        let elders = *brood_of.entry(parent).or_insert_with(|| {
            let ancestor = add(&mut broods, 0);
            broods[ancestor].add(profile, parent);
            ancestor
        });
        let own_site = site(profile, thread.start);
        let brood = match broods[elders].start.is_some() && site(profile, broods[elders].start) == own_site {
            true => elders,
            false => *ids.entry((elders, own_site)).or_insert_with(|| add(&mut broods, elders)),
        };
        broods[brood].add(profile, id);
        brood_of.insert(id, brood);
    }
    for index in 0..broods.len() {
        let mut children = std::mem::take(&mut broods[index].children);
        children.sort_by_key(|&child| broods[child].rank());
        broods[index].children = children;
    }
    broods
}

/// Each thread's methods by self CPU time, hottest first.
pub fn methods_by_thread(profile: &Profile) -> FxHashMap<ThreadId, Vec<(MethodId, f64)>> {
    let mut times = FxHashMap::<_, f64>::default();
    for context in profile.contexts.iter().filter(|context| context.cpu.ns > 0.0) {
        context
            .thread
            .inspect(|&thread| *times.entry((thread, context.method)).or_default() += context.cpu.ns);
    }
    let mut by_thread = FxHashMap::<_, Vec<_>>::default();
    for ((thread, method), ns) in times {
        by_thread.entry(thread).or_default().push((method, ns));
    }
    by_thread
        .values_mut()
        .for_each(|methods| methods.sort_by_key(|&(method, ns)| (Reverse(ns as u64), method)));
    by_thread
}
