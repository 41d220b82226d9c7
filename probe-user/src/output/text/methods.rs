//! Tables of methods, and one method's callers and callees.

use super::{Measure, Report, calls, cell, more};
use crate::{
    analysis::Edge,
    model::{MethodId, Source},
    output::{
        names::printable,
        table::Table,
        units::{count, percent, time},
    },
};
use std::{
    cmp::Reverse,
    io::{self, Write},
};

const ROWS: usize = 20;

impl Report<'_> {
    pub(super) fn methods(&self, title: &str, by: Measure, out: &mut dyn Write) -> io::Result<()> {
        self.heading(out, title)?;
        let mut table = Table::new(&[
            "Share",
            "Self CPU",
            "Total CPU",
            "Margin",
            "Calls",
            "Threw?",
            "Line?",
            "Probes?",
            "Wall?",
            "Method",
        ]);
        let mut ids = self.ranked(by);
        ids.retain(|&id| by(self.figures(id)).ns > 0.0 || self.method(id).traced);
        for &id in ids.iter().take(ROWS) {
            let (method, figures) = (self.method(id), self.figures(id));
            let cpu = by(figures);
            let cells = [
                percent(cpu.ns, self.whole_ns),
                time(figures.self_cpu.ns),
                time(figures.total.cpu.ns),
                cell(cpu.ns > 0.0, format!("±{:.0}%", 100.0 * cpu.margin_ns() / cpu.ns)),
                calls(method.traced.then_some(figures.calls), !method.partial),
                cell(figures.throws > 0, count(figures.throws)),
                self.profile.hottest_line(id).map(|line| line.to_string()).unwrap_or_default(),
                cell(
                    figures.probes_ns > 0.0,
                    format!("{:.0}%", 100.0 * figures.probes_ns / figures.self_cpu.ns),
                ),
                cell(method.traced, time(figures.total.wall_ns())),
            ];
            table.row(cells, move |width| self.names.long(id, width));
        }
        table.write(self.width, out)?;
        more(out, ids.len(), ROWS)
    }

    pub(super) fn focus(&self, id: MethodId, out: &mut dyn Write) -> io::Result<()> {
        let (method, figures) = (self.method(id), self.figures(id));
        let line = method.line.map(|line| format!(":{line}")).unwrap_or_default();
        let source = method
            .source_file
            .as_ref()
            .map(|file| printable(&format!(" ({file}{line})")))
            .unwrap_or_default();
        let name = self.names.long(id, self.width.saturating_sub(23 + source.len()).max(20));
        self.heading(out, &format!("Callers and callees of {name}{source}"))?;

        let mut edges: Vec<&Edge> =
            self.analysis.edges.iter().filter(|edge| edge.callee == id || edge.caller == Some(id)).collect();
        edges.sort_by_key(|edge| Reverse((edge.total.cpu.ns as u64, edge.calls)));
        let callers =
            edges.iter().filter(|edge| edge.callee == id).map(|edge| ("from  ", edge.caller, **edge));
        let callees = edges
            .iter()
            .filter(|edge| edge.caller == Some(id))
            .map(|edge| ("calls ", Some(edge.callee), **edge));
        let itself = Edge {
            caller: None,
            callee: id,
            calls: method.traced.then_some(figures.calls),
            total: figures.total,
            has_wall: method.traced,
            exact: !method.partial,
        };

        let nobody = if self.profile.run.source == Source::Sample {
            "(start of a thread)"
        } else {
            "(no known caller)"
        };
        let mut table = Table::new(&["Total CPU", "Wall?", "Calls", "Line?", "Method"]);
        for (role, other, edge) in callers.chain([("  ==> ", Some(id), itself)]).chain(callees) {
            let lines =
                edge.caller.into_iter().flat_map(|caller| self.profile.call_lines(caller, edge.callee));
            let cells = [
                cell(figures.has_times || edge.caller.is_some(), time(edge.total.cpu.ns)),
                cell(edge.has_wall, time(edge.total.wall_ns())),
                calls(edge.calls, edge.exact),
                lines.take(3).map(|line| line.to_string()).collect::<Vec<_>>().join(","),
            ];
            table.row(cells, move |width| {
                role.to_owned()
                    + &other.map_or(nobody.into(), |other| self.names.long(other, width - role.len()))
            });
        }
        table.write(self.width, out)
    }
}
