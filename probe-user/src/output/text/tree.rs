//! The call tree's costliest paths.

use super::{Report, calls, cell};
use crate::{
    analysis::{Branch, CallTree},
    output::{
        table::Table,
        units::{percent, time},
    },
};
use std::{
    collections::{BinaryHeap, HashSet},
    io::{self, Write},
};

const ROWS: usize = 60;
/// A deeper tree indents only where it forks.
const INDENTED_LEVELS: usize = 9;

impl Report<'_> {
    pub(super) fn tree(&self, out: &mut dyn Write) -> io::Result<()> {
        let tree = CallTree::of(self.profile);
        let shown = choose(&tree);
        let is_whole = shown.len() == tree.branches.len();
        self.heading(
            out,
            if is_whole { "Call tree" } else { "Call tree, costliest paths (--focus shows any method)" },
        )?;

        let depth = |id: usize| {
            std::iter::successors(Some(id), |&id| (id != 0).then(|| tree.branches[id].parent)).count()
        };
        let is_deep = shown.iter().any(|&id| depth(id) > INDENTED_LEVELS);
        // Each child, what goes before its name, and what goes before the lines below it.
        let lines = |parent: usize, trunk: &str| {
            let children: Vec<_> =
                tree.branches[parent].children.iter().filter(|child| shown.contains(child)).collect();
            let line = |(index, &&child): (usize, &&usize)| {
                let (fork, below) = match children.len() - index {
                    _ if (parent == 0 && !is_deep) || (children.len() == 1 && is_deep) => ("", ""),
                    1 => ("└ ", "  "),
                    _ => ("├ ", "│ "),
                };
                (child, format!("{trunk}{fork}"), format!("{trunk}{below}"))
            };
            children.iter().enumerate().rev().map(line).collect::<Vec<_>>()
        };

        let mut table = Table::new(&["Share", "Total CPU", "Self CPU?", "Calls", "Wall?", "Method"]);
        let mut pending = lines(0, "");
        while let Some((id, lead, below)) = pending.pop() {
            let Branch { method, after_gap, is_recursive, calls: counted, total, self_cpu_ns, .. } =
                tree.branches[id];
            let cells = [
                percent(total.cpu.ns, self.whole_ns),
                time(total.cpu.ns),
                time(self_cpu_ns),
                calls(Some(counted).filter(|&counted| counted > 0), !self.method(method).partial),
                cell(counted > 0, time(total.wall_ns())),
            ];
            table.row(cells, move |width| {
                let suffix = if is_recursive { " (recursive)" } else { "" };
                let lead = indent(&lead, width / 2) + if after_gap { "… " } else { "" };
                let room = width.saturating_sub(lead.chars().count() + suffix.len());
                format!("{lead}{}{suffix}", self.names.short(method, room))
            });
            pending.extend(lines(id, &below));
        }
        table.write(self.width, out)?;
        if is_deep {
            writeln!(out, "  A name with no fork before it is called by the one above.")?;
        }
        Ok(())
    }
}

/// The costliest branches whose parents are chosen too, and the root.
fn choose(tree: &CallTree) -> HashSet<usize> {
    let mut shown = HashSet::new();
    let mut frontier = BinaryHeap::from([(tree.rank(0), 0)]);
    while let Some((_, id)) = frontier.pop().filter(|_| shown.len() <= ROWS) {
        shown.insert(id);
        frontier.extend(tree.branches[id].children.iter().take(ROWS).map(|&child| (tree.rank(child), child)));
    }
    shown
}

/// A tree's lines, without the outer levels if they are wider than `room`.
fn indent(lead: &str, room: usize) -> String {
    match lead.chars().count().saturating_sub(room) {
        0 => lead.into(),
        excess => std::iter::once('<').chain(lead.chars().skip(excess + 1)).collect(),
    }
}
