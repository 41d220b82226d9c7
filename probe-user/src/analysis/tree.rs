//! The call tree of all threads together.

use super::{Total, own_time};
use crate::{
    model::{MethodId, Profile},
    sparse::Sparse,
};

#[derive(Default)]
pub struct Branch {
    pub method: MethodId,
    pub after_gap: bool,
    /// The method's calls of itself are folded into this branch.
    pub is_recursive: bool,
    pub calls: u64,
    pub total: Total,
    pub self_cpu_ns: f64,
    /// Costliest first.
    pub children: Vec<usize>,
    pub parent: usize,
}

pub struct CallTree {
    /// The first is the root, and stands for no method.
    pub branches: Vec<Branch>,
}

impl CallTree {
    pub fn of(profile: &Profile) -> Self {
        let mut branches = vec![Branch::default()];
        let mut ids = Sparse::default();
        let mut branch_of = Vec::with_capacity(profile.contexts.len());
        for context in &profile.contexts {
            let parent = context.parent.map_or(0, |parent| branch_of[parent as usize]);
            let (method, after_gap) = (context.method, context.after_gap);
            let id = if parent != 0 && branches[parent].method == method && !after_gap {
                branches[parent].is_recursive = true;
                parent
            } else {
                ids.get_or_insert(parent as u32, (method, after_gap), || {
                    let id = branches.len();
                    branches[parent].children.push(id);
                    branches.push(Branch { method, after_gap, parent, ..Branch::default() });
                    id
                })
            };
            let branch = &mut branches[id];
            branch.calls = branch.calls.saturating_add(context.calls);
            branch.total += own_time(context);
            branch.self_cpu_ns += context.cpu.ns;
            branch_of.push(id);
        }

        let mut tree = Self { branches };
        for id in (0..tree.branches.len()).rev() {
            let mut children = std::mem::take(&mut tree.branches[id].children);
            children.sort_by_key(|&child| std::cmp::Reverse(tree.rank(child)));
            let Branch { parent, total, .. } = tree.branches[id];
            tree.branches[id].children = children;
            if id != 0 {
                tree.branches[parent].total += total;
            }
        }
        tree
    }

    /// What makes a branch worth showing.
    pub fn rank(&self, id: usize) -> impl Ord + use<> {
        let branch = &self.branches[id];
        (branch.total.cpu.ns as u64, branch.total.off_cpu_ns, branch.calls, std::cmp::Reverse(branch.method))
    }
}

/// The nodes of a forest, each followed by its descendants. A parent must come before its children.
///
/// Counting places is much faster than following links, whose cache misses cannot overlap.
pub fn depth_first(parents: &[Option<u32>]) -> Vec<u32> {
    // Slot 0 is for the roots' parent.
    let slot = |parent: Option<u32>| parent.map_or(0, |parent| parent as usize + 1);
    let mut sizes = vec![1u32; parents.len() + 1];
    parents.iter().enumerate().rev().for_each(|(id, &parent)| sizes[slot(parent)] += sizes[id + 1]);
    // Where each node's next child goes.
    let (mut places, mut order) = (vec![0; sizes.len()], vec![0; parents.len()]);
    for (id, &parent) in parents.iter().enumerate() {
        let place = places[slot(parent)];
        (places[slot(parent)], places[id + 1]) = (place + sizes[id + 1], place + 1);
        order[place as usize] = id as u32;
    }
    order
}
