//! The call tree of all threads together.

use super::{Total, own_time};
use crate::model::{MethodId, Profile};
use rustc_hash::FxHashMap;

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
        let mut ids = FxHashMap::default();
        let mut branch_of = Vec::with_capacity(profile.contexts.len());
        for context in &profile.contexts {
            let parent = context.parent.map_or(0, |parent| branch_of[parent as usize]);
            let (method, after_gap) = (context.method, context.after_gap);
            let id = if parent != 0 && branches[parent].method == method && !after_gap {
                branches[parent].is_recursive = true;
                parent
            } else {
                *ids.entry((parent as u32, method, after_gap)).or_insert_with(|| {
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
