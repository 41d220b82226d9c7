//! The greatest changes, as tables.

use super::{Change, Comparison, Figures};
use crate::output::{
    names::Names,
    printable,
    table::Table,
    units::{count, rate, time},
};
use std::io::{self, Write};

const ROWS: usize = 15;
/// A method is an edge without a caller to name.
type Key = (Option<Option<u32>>, u32);
type Pick = fn(&Figures) -> Option<Change>;

const SELF: Pick = |figures| figures.self_cpu_ns_per_s;
const TOTAL: Pick = |figures| Some(figures.total_cpu_ns_per_s);
const CALLS: Pick = |figures| Some(figures.calls_per_s);

struct Section {
    title: &'static str,
    of_edges: bool,
    pick: Pick,
    is_time: bool,
}

const SECTIONS: [Section; 5] = [
    Section { title: "Methods by change in self CPU a second", of_edges: false, pick: SELF, is_time: true },
    Section { title: "Methods by change in total CPU a second", of_edges: false, pick: TOTAL, is_time: true },
    Section { title: "Methods by change in calls a second", of_edges: false, pick: CALLS, is_time: false },
    Section { title: "Edges by change in CPU a second", of_edges: true, pick: TOTAL, is_time: true },
    Section { title: "Edges by change in calls a second", of_edges: true, pick: CALLS, is_time: false },
];

pub fn render(comparison: &Comparison<'_>, width: usize, out: &mut dyn Write) -> io::Result<()> {
    let mut paragraph = |text: &str| writeln!(out, "{}", textwrap::fill(&printable(text), width));
    for (side, profile) in ["Old", "New"].iter().zip(comparison.profiles) {
        let (cores, length) =
            (profile.cpu_ns() as f64 / profile.duration_ns as f64, time(profile.duration_ns as f64));
        let (pid, source) = (profile.run.jvm.pid, profile.run.source.name());
        paragraph(&format!("{side}: {length} of JVM {pid} ({source}), using {cores:.2} cores."))?;
        profile.run.notes.iter().try_for_each(|note| paragraph(&format!("  {note}")))?;
    }
    if comparison.profiles[0].run.source != comparison.profiles[1].run.source {
        paragraph(
            "The runs have different sources, so part of any change is a change in the cost of tracing.",
        )?;
    }
    let names = Names::new(&comparison.methods);
    let mut has_changes = false;
    for section in &SECTIONS {
        has_changes |= section.write(comparison, &names, width, out)?;
    }
    let legend = if has_changes {
        "Figures are for each second of their run. Margin is the 95% interval of a change in CPU; a change within \
         it is marked ?, and may be chance. ~ marks a count that covers only part of its run."
    } else {
        "Nothing changed."
    };
    writeln!(out, "\n{}", textwrap::fill(legend, width))
}

impl Section {
    /// Says whether there was any change to show.
    fn write(
        &self,
        comparison: &Comparison<'_>,
        names: &Names<'_>,
        width: usize,
        out: &mut dyn Write,
    ) -> io::Result<bool> {
        let methods = comparison.by_method.iter().map(|(&id, figures)| ((None, id), figures));
        let edges =
            comparison.by_edge.iter().map(|(&(caller, callee), figures)| ((Some(caller), callee), figures));
        let all = methods.chain(edges).filter(|(key, _): &(Key, _)| key.0.is_some() == self.of_edges);
        let changed = all.filter_map(|(key, figures)| {
            let change = (self.pick)(figures)?;
            Some((key, change, change.difference().filter(|&difference| difference != 0.0)?, figures.exact))
        });
        let mut rows: Vec<_> = changed.collect();
        if rows.is_empty() {
            return Ok(false);
        }
        rows.sort_by(|a, b| b.2.abs().total_cmp(&a.2.abs()));
        writeln!(out, "\n{}", self.title)?;
        let subject = if self.of_edges { "Caller > callee" } else { "Method" };
        let mut table = Table::new(&["Old", "New", "Change", "", "Margin?", subject]);
        for &((caller, callee), change, difference, is_exact) in rows.iter().take(ROWS) {
            table.row(self.cells(change, difference, is_exact), move |width| match caller {
                None => names.long(callee, width),
                Some(caller) => {
                    let caller = caller.map_or("(none)".into(), |id| names.short(id, width / 2));
                    let left = width.saturating_sub(console::measure_text_width(&caller) + 3);
                    format!("{caller} > {}", names.short(callee, left))
                }
            });
        }
        table.write(width, out)?;
        if rows.len() > ROWS {
            writeln!(out, "  and {} more; -o FILE.json has them all", count((rows.len() - ROWS) as u64))?;
        }
        Ok(true)
    }

    fn cells(&self, change: Change, difference: f64, is_exact: bool) -> [String; 5] {
        let show = if self.is_time { time } else { rate };
        let (old, new) = (change.old.unwrap_or(0.0), change.new.unwrap_or(0.0));
        let doubt = match self.is_time {
            true if difference.abs() <= change.margin => "?",
            false if !is_exact => "~",
            _ => "",
        };
        let relative = match (old, new) {
            (0.0, _) => "new".into(),
            (_, 0.0) => "gone".into(),
            _ => format!("{:+.0}%", 100.0 * difference / old),
        };
        let sign = if difference < 0.0 { '-' } else { '+' };
        let margin = if self.is_time { format!("±{}", time(change.margin)) } else { String::new() };
        [show(old), show(new), format!("{doubt}{sign}{}", show(difference.abs())), relative, margin]
    }
}
