//! The text report: the answer first, then the evidence, then what is missing.

mod closing;
mod locks;
mod memory;
mod methods;
mod safepoints;
mod slow;
mod stacks;
mod summary;
mod threads;
mod tree;

use super::{
    View,
    names::{Names, printable, shorten},
    units::count,
};
use crate::{
    analysis::{Analysis, MethodFigures},
    model::{Cpu, Method, MethodId, Profile},
};
use std::{
    cmp::Reverse,
    io::{self, Write},
};

const FOCUSED_METHODS: usize = 20;

struct Report<'a> {
    analysis: &'a Analysis<'a>,
    profile: &'a Profile,
    names: Names<'a>,
    /// What shares are shares of.
    whole_ns: f64,
    width: usize,
}

/// A sentence for the head of the report, and the time that it is about.
type Finding = (f64, String);

type Measure = fn(&MethodFigures) -> Cpu;
const SELF: Measure = |method| method.self_cpu;
const TOTAL: Measure = |method| method.total.cpu;

pub fn render(analysis: &Analysis<'_>, view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    let profile = analysis.profile;
    let names = Names::new(&profile.methods);
    let report = Report { analysis, profile, names, whole_ns: analysis.traced_cpu_ns(), width: view.width };
    report.summary(out)?;
    for pattern in view.focus {
        let mut focused = report.ranked(TOTAL);
        focused.retain(|&id| pattern.matches(&report.method(id).qualified_name()));
        if focused.is_empty() {
            report.paragraph(
                out,
                "\n",
                &format!("--focus '{pattern}' matches none of the methods that were seen."),
            )?;
        }
        focused.iter().take(FOCUSED_METHODS).try_for_each(|&id| report.focus(id, out))?;
        more(out, focused.len(), FOCUSED_METHODS)?;
    }
    report.slow_calls(out)?;
    report.latencies(out)?;
    if !profile.contexts.is_empty() {
        report.methods("Methods by self CPU", SELF, out)?;
        report.methods("Methods by total CPU", TOTAL, out)?;
        report.tree(out)?;
    }
    report.threads(out)?;
    report.families(out)?;
    report.locks(out)?;
    report.safepoints(out)?;
    report.allocations(out)?;
    report.objects(out)?;
    report.losses(out)?;
    report.legend(out)?;
    report.next_step(out)
}

fn more(out: &mut dyn Write, all: usize, shown: usize) -> io::Result<()> {
    match all.saturating_sub(shown) {
        0 => Ok(()),
        rest => writeln!(out, "  and {} more; -o FILE.json has them all", count(rest as u64)),
    }
}

/// Empty if the calls were not counted.
fn calls(calls: Option<u64>, is_exact: bool) -> String {
    calls.map(|calls| format!("{}{}", if is_exact { "" } else { "~" }, count(calls))).unwrap_or_default()
}

/// A cell that is left empty unless `is_known`.
fn cell(is_known: bool, text: String) -> String {
    if is_known { text } else { String::new() }
}

impl Report<'_> {
    fn method(&self, id: MethodId) -> &Method {
        &self.profile.methods[id as usize]
    }

    fn figures(&self, id: MethodId) -> &MethodFigures {
        &self.analysis.methods[id as usize]
    }

    fn heading(&self, out: &mut dyn Write, title: &str) -> io::Result<()> {
        writeln!(out, "\n{}", shorten(title, self.width))
    }

    /// Wraps `text` after `lead`, which is an indent or a blank line.
    fn paragraph(&self, out: &mut dyn Write, lead: &str, text: &str) -> io::Result<()> {
        let indent = lead.trim_start_matches('\n');
        let options = textwrap::Options::new(self.width).initial_indent(indent).subsequent_indent(indent);
        let wrapped =
            textwrap::fill(&printable(text), options.word_splitter(textwrap::WordSplitter::NoHyphenation));
        writeln!(out, "{}{wrapped}", lead.trim_end_matches(' '))
    }

    fn ranked(&self, by: Measure) -> Vec<MethodId> {
        let mut ids: Vec<_> = (0..self.profile.methods.len() as MethodId).collect();
        ids.retain(|&id| {
            self.figures(id).has_times
                || self.analysis.edges.binary_search_by_key(&Some(id), |edge| edge.caller).is_ok()
        });
        ids.sort_by_key(|&id| Reverse((by(self.figures(id)).ns as u64, self.figures(id).calls)));
        ids
    }
}
