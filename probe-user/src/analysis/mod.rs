//! Sums a profile's contexts into methods, edges and one call tree.

mod advice;
pub mod allocations;
mod entries;
pub mod locks;
pub mod safepoints;
pub mod slow;
pub mod threads;
mod tree;

pub use advice::hottest_own_methods;
pub use tree::{Branch, CallTree, depth_first};

use crate::model::{Context, Cpu, Method, MethodId, Profile, Source};
use rustc_hash::FxHashMap;

/// CPU and off-CPU time, callees included.
#[derive(Clone, Copy, Default)]
pub struct Total {
    pub cpu: Cpu,
    pub off_cpu_ns: u64,
}

impl Total {
    pub fn wall_ns(self) -> f64 {
        self.cpu.ns + self.off_cpu_ns as f64
    }
}

impl std::ops::AddAssign for Total {
    fn add_assign(&mut self, other: Self) {
        self.cpu += other.cpu;
        self.off_cpu_ns = self.off_cpu_ns.saturating_add(other.off_cpu_ns);
    }
}

#[derive(Clone, Copy, Default)]
pub struct MethodFigures {
    pub calls: u64,
    pub throws: u64,
    pub self_cpu: Cpu,
    pub probes_ns: f64,
    /// False for a method that is known only as the caller of traced ones.
    pub has_times: bool,
    pub total: Total,
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub caller: Option<MethodId>,
    pub callee: MethodId,
    /// `None` if the callee is not traced.
    pub calls: Option<u64>,
    pub total: Total,
    pub has_wall: bool,
    pub exact: bool,
}

pub struct Analysis<'a> {
    pub profile: &'a Profile,
    /// In the order of the profile's methods.
    pub methods: Vec<MethodFigures>,
    /// Sorted by caller, then callee.
    pub edges: Vec<Edge>,
}

fn own_time(context: &Context) -> Total {
    Total { cpu: context.cpu, off_cpu_ns: context.off_cpu_ns }
}

impl<'a> Analysis<'a> {
    pub fn of(profile: &'a Profile) -> Self {
        let contexts = &profile.contexts;
        let mut totals: Vec<_> = contexts.iter().map(own_time).collect();
        let parents: Vec<_> = contexts.iter().map(|context| context.parent).collect();
        for (index, parent) in parents.iter().enumerate().rev() {
            let total = totals[index];
            parent.iter().for_each(|&parent| totals[parent as usize] += total);
        }

        let mut analysis = Self {
            profile,
            methods: vec![MethodFigures::default(); profile.methods.len()],
            edges: Vec::new(),
        };
        let mut edge_ids = FxHashMap::default();
        // How often each method and edge is on the current path: only the outermost adds to a total.
        let (mut open_methods, mut open_edges) = (vec![0u32; profile.methods.len()], Vec::<u32>::new());
        let mut path: Vec<(usize, Option<usize>)> = Vec::new();
        for index in depth_first(&parents).into_iter().map(|index| index as usize) {
            let context = &contexts[index];
            while let Some((done, edge)) = path.pop_if(|(open, _)| Some(*open as u32) != context.parent) {
                open_methods[contexts[done].method as usize] -= 1;
                edge.into_iter().for_each(|edge| open_edges[edge] -= 1);
            }
            let method = &mut analysis.methods[context.method as usize];
            method.calls = method.calls.saturating_add(context.calls);
            method.throws = method.throws.saturating_add(context.throws);
            method.self_cpu += context.cpu;
            method.has_times = true;
            method.probes_ns += context.probes_ns;
            if open(&mut open_methods[context.method as usize]) {
                method.total += totals[index];
            }

            let parent = context.parent.map(|parent| &contexts[parent as usize]);
            let id = (!context.after_gap).then(|| {
                let (caller, callee) = (parent.map(|parent| parent.method), context.method);
                *edge_ids.entry((caller, callee)).or_insert_with(|| {
                    let Method { traced, partial, .. } = profile.methods[callee as usize];
                    let (calls, exact) = (traced.then_some(0), traced && !partial);
                    analysis.edges.push(Edge {
                        caller,
                        callee,
                        calls,
                        total: Total::default(),
                        has_wall: traced,
                        exact,
                    });
                    open_edges.push(0);
                    open_edges.len() - 1
                })
            });
            if let Some(id) = id {
                let edge = &mut analysis.edges[id];
                edge.calls = edge.calls.map(|calls| calls.saturating_add(context.calls));
                edge.exact &= !parent.is_some_and(|parent| {
                    parent.repaired
                        || profile.methods[parent.method as usize].partial
                        || profile.bridges.contains(&(parent.method, context.method))
                });
                if open(&mut open_edges[id]) {
                    edge.total += totals[index];
                }
            }
            path.push((index, id));
        }
        // Sampling measures all code, so a method that was only seen waiting used no CPU that could be seen.
        if profile.run.source == Source::Sample {
            analysis.methods.iter_mut().for_each(|method| method.has_times = true);
        }
        analysis.split_entries();
        analysis
    }

    pub fn calls(&self) -> u64 {
        self.methods.iter().fold(0, |sum, method| sum.saturating_add(method.calls))
    }

    /// CPU time in all contexts.
    pub fn traced_cpu_ns(&self) -> f64 {
        self.methods.iter().map(|method| method.self_cpu.ns).sum()
    }
}

/// Returns true for the outermost.
fn open(depth: &mut u32) -> bool {
    *depth += 1;
    *depth == 1
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Against the definition: a total is the time of all stacks that hold the method or the edge.
        #[test]
        fn totals_count_recursion_once(rows in prop::collection::vec((any::<u32>(), 0..4u32, 0..100u32, prop::bool::weighted(0.1)), 1..60)) {
            let contexts: Vec<_> = (0u32..).zip(&rows).map(|(index, &(parent, method, ns, after_gap))| Context {
                parent: Some(parent % (index + 1)).filter(|&parent| parent < index),
                method,
                after_gap,
                calls: 1,
                cpu: Cpu { ns: ns.into(), variance: 0.0 },
                ..Context::default()
            }).collect();
            let profile = Profile { methods: vec![Method { traced: true, ..Method::default() }; 4], contexts, ..Profile::default() };
            let parent = |context: &&Context| context.parent.map(|parent| &profile.contexts[parent as usize]);
            let time_where = |holds: &dyn Fn(&Context) -> bool| {
                let stacks = profile.contexts.iter().filter(|&top| std::iter::successors(Some(top), parent).any(holds));
                stacks.map(|top| top.cpu.ns).sum::<f64>()
            };

            let analysis = Analysis::of(&profile);
            for (method, figures) in (0..).zip(&analysis.methods) {
                prop_assert_eq!(figures.total.cpu.ns, time_where(&|context| context.method == method));
            }
            for edge in &analysis.edges {
                let is_edge = |context: &Context| {
                    !context.after_gap && (parent(&context).map(|caller| caller.method), context.method) == (edge.caller, edge.callee)
                };
                prop_assert_eq!(edge.total.cpu.ns, time_where(&is_edge));
                prop_assert_eq!(edge.calls.unwrap() as usize, profile.contexts.iter().filter(|context| is_edge(context)).count());
            }
            let tree = CallTree::of(&profile);
            prop_assert_eq!(tree.branches[0].total.cpu.ns, time_where(&|_| true));
        }
    }
}
