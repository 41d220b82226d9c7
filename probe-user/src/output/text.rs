//! The text report: the answer first, then the evidence, then what is missing.

use super::{
    View,
    names::{Names, printable, shorten},
    table::Table,
    units::{count, percent, plural, time},
};
use crate::{
    analysis::{Analysis, Branch, CallTree, Edge, MethodFigures},
    model::{Lost, MethodId, Profile, Source},
};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, HashSet},
    io::{self, Write},
};

const METHOD_ROWS: usize = 20;
const TREE_ROWS: usize = 60;
/// A deeper tree indents only where it forks.
const INDENTED_LEVELS: usize = 9;
const THREAD_ROWS: usize = 10;
const FOCUSED_METHODS: usize = 20;
const SKIPPED_NAMES: usize = 5;

struct Report<'a> {
    analysis: &'a Analysis<'a>,
    profile: &'a Profile,
    names: Names<'a>,
    traced_cpu_ns: f64,
    width: usize,
}

pub fn render(analysis: &Analysis<'_>, view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    let profile = analysis.profile;
    let names = Names::new(&profile.methods);
    let report =
        Report { analysis, profile, names, traced_cpu_ns: analysis.traced_cpu_ns(), width: view.width };
    report.summary(out)?;
    for pattern in view.focus {
        let mut focused = report.ranked(|method| method.total.cpu.ns);
        focused.retain(|&id| pattern.matches(&profile.methods[id as usize].qualified_name()));
        if focused.is_empty() {
            report.paragraph(
                out,
                "\n",
                &format!("--focus '{pattern}' matches none of the methods that were called."),
            )?;
        }
        focused.iter().take(FOCUSED_METHODS).try_for_each(|&id| report.focus(id, out))?;
        report.more(out, focused.len(), FOCUSED_METHODS)?;
    }
    if !profile.methods.is_empty() {
        report.methods("Methods by self CPU", |method| method.self_cpu.ns, out)?;
        if profile.methods.len() > 1 {
            report.methods("Methods by total CPU", |method| method.total.cpu.ns, out)?;
        }
        report.tree(out)?;
    }
    report.threads(out)?;
    report.losses(out)?;
    report.legend(out)
}

impl Report<'_> {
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

    fn more(&self, out: &mut dyn Write, all: usize, shown: usize) -> io::Result<()> {
        match all.saturating_sub(shown) {
            0 => Ok(()),
            rest => writeln!(out, "  and {} more; -o FILE.json has them all", count(rest as u64)),
        }
    }

    fn ranked(&self, by: impl Fn(&MethodFigures) -> f64) -> Vec<MethodId> {
        let mut ids: Vec<_> = (0..self.profile.methods.len() as MethodId).collect();
        ids.sort_by_key(|&id| {
            let method = &self.analysis.methods[id as usize];
            Reverse((by(method) as u64, method.calls))
        });
        ids
    }

    fn calls(&self, calls: u64, is_exact: bool) -> String {
        format!("{}{}", if is_exact { "" } else { "~" }, count(calls))
    }

    fn summary(&self, out: &mut dyn Write) -> io::Result<()> {
        let profile = self.profile;
        let hottest = self.ranked(|method| method.self_cpu.ns).first().copied();
        let answer = match (hottest, profile.woven) {
            (Some(id), _) if self.traced_cpu_ns > 0.0 => {
                let method = &self.analysis.methods[id as usize];
                format!(
                    "Most CPU went to {}: {} in {}, {} of the CPU time in traced methods.",
                    self.names.long(id, self.width),
                    time(method.self_cpu.ns),
                    plural(method.calls, "call", "calls"),
                    percent(method.self_cpu.ns, self.traced_cpu_ns)
                )
            }
            (Some(_), _) => "The traced methods used too little CPU to measure.".into(),
            (None, Some(0)) if profile.skipped.is_empty() => "No method matched.".into(),
            (None, Some(0)) => "None of the matching methods could be traced.".into(),
            (None, Some(woven)) => {
                format!("{} matched, but none was called.", plural(woven.into(), "method", "methods"))
            }
            (None, None) => "No method was called.".into(),
        };
        self.paragraph(out, "", &answer)?;
        profile.notes.iter().try_for_each(|note| self.paragraph(out, "", note))?;

        let version =
            profile.jvm.version.as_ref().map(|version| format!(", JDK {version}")).unwrap_or_default();
        let command = profile.jvm.command.get(1..).unwrap_or_default().join(" ");
        let jvm = printable(&format!("{}{version}: {command}", profile.jvm.pid));
        writeln!(out, "\n  JVM     {}", shorten(&jvm, self.width.saturating_sub(10)))?;
        let of = profile.woven.map(|woven| format!(" of {}", count(woven.into()))).unwrap_or_default();
        let called = format!("{}{of} methods", count(profile.methods.len() as u64));
        let calls = plural(self.analysis.calls(), "call", "calls");
        writeln!(out, "  Traced  {}: {calls} to {called}", time(profile.duration_ns as f64))?;
        let [all, traced, probes] =
            [profile.cpu_ns() as f64, self.traced_cpu_ns, profile.overhead.probes_ns as f64].map(time);
        let relation = if profile.source == Source::Usdt { "and, apart from that," } else { "of which" };
        writeln!(out, "  CPU     {all}: {traced} in traced methods, {relation} {probes} in probes")
    }

    fn methods(&self, title: &str, by: fn(&MethodFigures) -> f64, out: &mut dyn Write) -> io::Result<()> {
        self.heading(out, title)?;
        let mut table = Table::new(&[
            "Share",
            "Self CPU",
            "Total CPU",
            "Margin",
            "Calls",
            "Threw?",
            "Wall?",
            "Probes?",
            "Method",
        ]);
        for id in self.ranked(by).into_iter().take(METHOD_ROWS) {
            let method = &self.analysis.methods[id as usize];
            let ranked_cpu =
                if by(method) == method.self_cpu.ns { method.self_cpu } else { method.total.cpu };
            let cells = [
                percent(by(method), self.traced_cpu_ns),
                time(method.self_cpu.ns),
                time(method.total.cpu.ns),
                if ranked_cpu.ns > 0.0 {
                    format!("±{:.0}%", 100.0 * ranked_cpu.margin_ns() / ranked_cpu.ns)
                } else {
                    String::new()
                },
                self.calls(method.calls, !self.profile.methods[id as usize].partial),
                if method.throws > 0 { count(method.throws) } else { String::new() },
                time(method.total.wall_ns()),
                if method.probes_ns > 0.0 {
                    format!("{:.0}%", 100.0 * method.probes_ns / method.self_cpu.ns)
                } else {
                    String::new()
                },
            ];
            table.row(cells, move |width| self.names.long(id, width));
        }
        table.write(self.width, out)?;
        self.more(out, self.profile.methods.len(), METHOD_ROWS)
    }

    fn focus(&self, id: MethodId, out: &mut dyn Write) -> io::Result<()> {
        let (method, figures) = (&self.profile.methods[id as usize], &self.analysis.methods[id as usize]);
        let line = method.line.map(|line| format!(":{line}")).unwrap_or_default();
        let source = method
            .source_file
            .as_ref()
            .map(|file| printable(&format!(" ({file}{line})")))
            .unwrap_or_default();
        let name = self.names.long(id, self.width.saturating_sub(23 + source.len()).max(20));
        self.heading(out, &format!("Callers and callees of {name}{source}"))?;

        let mut table = Table::new(&["Total CPU", "Wall?", "Calls", "Method"]);
        let mut edges: Vec<&Edge> =
            self.analysis.edges.iter().filter(|edge| edge.callee == id || edge.caller == Some(id)).collect();
        edges.sort_by_key(|edge| Reverse((edge.total.cpu.ns as u64, edge.calls)));
        let callers = edges
            .iter()
            .filter(|edge| edge.callee == id)
            .map(|edge| ("from  ", edge.caller, edge.total, edge.calls, edge.exact));
        let callees = edges
            .iter()
            .filter(|edge| edge.caller == Some(id))
            .map(|edge| ("calls ", Some(edge.callee), edge.total, edge.calls, edge.exact));
        let itself = ("  ==> ", Some(id), figures.total, figures.calls, !method.partial);
        for (role, other, total, calls, is_exact) in callers.chain([itself]).chain(callees) {
            table.row(
                [time(total.cpu.ns), time(total.wall_ns()), self.calls(calls, is_exact)],
                move |width| {
                    role.to_owned()
                        + &other.map_or("(no traced caller)".into(), |other| {
                            self.names.long(other, width - role.len())
                        })
                },
            );
        }
        table.write(self.width, out)
    }

    fn tree(&self, out: &mut dyn Write) -> io::Result<()> {
        let tree = CallTree::of(self.profile);
        // The costliest branches whose parents are shown too.
        let mut shown = HashSet::new();
        let mut frontier = BinaryHeap::from([(tree.rank(0), 0)]);
        while let Some((_, id)) = frontier.pop().filter(|_| shown.len() <= TREE_ROWS) {
            shown.insert(id);
            frontier.extend(
                tree.branches[id].children.iter().take(TREE_ROWS).map(|&child| (tree.rank(child), child)),
            );
        }
        let is_whole = shown.len() == tree.branches.len();
        self.heading(
            out,
            if is_whole { "Call tree" } else { "Call tree, costliest paths (--focus shows any method)" },
        )?;

        let mut table = Table::new(&["Share", "Total CPU", "Self CPU?", "Calls", "Wall?", "Method"]);
        let children = |id: usize| {
            tree.branches[id]
                .children
                .iter()
                .copied()
                .filter(|child| shown.contains(child))
                .collect::<Vec<_>>()
        };
        let depth = |id: usize| {
            std::iter::successors(Some(id), |&id| (id != 0).then(|| tree.branches[id].parent)).count()
        };
        let is_deep = shown.iter().any(|&id| depth(id) > INDENTED_LEVELS);
        // Each child, what goes before its name, and what goes before the lines below it.
        let lines = |parent: usize, trunk: &str| {
            let children = children(parent);
            let line = |(index, &child): (usize, &usize)| {
                let (fork, below) = match children.len() - index {
                    _ if (parent == 0 && !is_deep) || (children.len() == 1 && is_deep) => ("", ""),
                    1 => ("└ ", "  "),
                    _ => ("├ ", "│ "),
                };
                (child, format!("{trunk}{fork}"), format!("{trunk}{below}"))
            };
            children.iter().enumerate().rev().map(line).collect::<Vec<_>>()
        };
        let mut pending = lines(0, "");
        while let Some((id, lead, below)) = pending.pop() {
            let Branch { method, after_gap, is_recursive, calls, total, self_cpu_ns, .. } = tree.branches[id];
            let cells = [
                percent(total.cpu.ns, self.traced_cpu_ns),
                time(total.cpu.ns),
                time(self_cpu_ns),
                if calls > 0 {
                    self.calls(calls, !self.profile.methods[method as usize].partial)
                } else {
                    "-".into()
                },
                time(total.wall_ns()),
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

    fn threads(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut threads: Vec<_> = self.profile.threads.iter().filter(|thread| thread.cpu_ns > 0).collect();
        if threads.is_empty() {
            return Ok(());
        }
        threads.sort_by_key(|thread| Reverse(thread.cpu_ns));
        self.heading(out, "Threads by CPU")?;
        let all = self.profile.cpu_ns() as f64;
        let mut table = Table::new(&["Share", "CPU", "Tid", "Thread"]);
        for thread in threads.iter().take(THREAD_ROWS) {
            let cells =
                [percent(thread.cpu_ns as f64, all), time(thread.cpu_ns as f64), thread.tid.to_string()];
            let state = if thread.alive { "" } else { " (ended)" };
            table.row(cells, move |width| shorten(&printable(&thread.name), width - state.len()) + state);
        }
        table.write(self.width, out)?;
        self.more(out, threads.len(), THREAD_ROWS)
    }

    fn losses(&self, out: &mut dyn Write) -> io::Result<()> {
        self.heading(out, if self.profile.lost.is_empty() { "Nothing was lost." } else { "Lost" })?;
        for (lost, &number) in &self.profile.lost {
            self.paragraph(out, "  ", &format!("{} {}", count(number), lost.describe().1))?;
            if *lost != Lost::SkippedMethods {
                continue;
            }
            let mut by_reason = BTreeMap::<_, Vec<_>>::new();
            for skipped in &self.profile.skipped {
                by_reason.entry(&skipped.reason).or_default().push(&skipped.method);
            }
            for (reason, methods) in by_reason {
                self.paragraph(out, "    ", &format!("{} because {reason}:", count(methods.len() as u64)))?;
                for method in methods.iter().take(SKIPPED_NAMES) {
                    writeln!(out, "      {}", shorten(&printable(method), self.width.saturating_sub(6)))?;
                }
                if methods.len() > SKIPPED_NAMES {
                    writeln!(out, "      …")?;
                }
            }
        }
        Ok(())
    }

    fn legend(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.profile.methods.is_empty() {
            return Ok(());
        }
        let method = match self.profile.source {
            Source::Weave => {
                "CPU is sampled, and Margin is its 95% interval. A caller is the nearest traced method, and Self CPU \
                 includes untraced callees. Probes is the part of Self CPU that tracing itself took."
            }
            Source::Usdt => {
                "CPU is measured, less the cost of the probes; for methods far shorter than a probe it is sampled. \
                 Margin is its 95% interval."
            }
        };
        let legend = format!(
            "Calls are exact unless marked ~. {method} Total CPU includes callees, and Wall adds time off the CPU."
        );
        self.paragraph(out, "\n", &legend)
    }
}

/// A tree's lines, without the outer levels if they are wider than `room`.
fn indent(lead: &str, room: usize) -> String {
    match lead.chars().count().saturating_sub(room) {
        0 => lead.into(),
        excess => std::iter::once('<').chain(lead.chars().skip(excess + 1)).collect(),
    }
}
