//! Calls that were timed: the slow ones, and the spread of all.

use super::{Finding, Report, cell, more};
use crate::{
    analysis::slow::{Step, cause, parts, tree},
    model::{Histogram, SlowCall},
    output::{
        names::shorten,
        table::Table,
        units::{count, percent, plural, time},
    },
};
use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
};

const ROWS: usize = 15;
const TREE_ROWS: usize = 30;
/// A branch with less of the call's time is left out.
const NOTABLE: f64 = 0.02;
const HISTOGRAMS: usize = 3;
const BAR: usize = 40;

impl Report<'_> {
    /// The slow calls by their largest part, slowest first; and the cause that took most time first.
    fn causes(&self) -> Vec<(&'static str, Vec<&SlowCall>)> {
        let mut causes = BTreeMap::<_, Vec<_>>::new();
        for call in self.slowest_first() {
            causes.entry(cause(call.times).0).or_default().push(call);
        }
        let mut causes: Vec<_> = causes.into_iter().collect();
        causes.sort_by_key(|(_, calls)| {
            Reverse(calls.iter().map(|call| u128::from(call.times.wall_ns())).sum::<u128>())
        });
        causes
    }

    fn slowest_first(&self) -> Vec<&SlowCall> {
        let mut calls: Vec<_> = self.profile.slow_calls.iter().flatten().collect();
        calls.sort_by_key(|call| Reverse(call.times.wall_ns()));
        calls
    }

    pub(super) fn slow_finding(&self) -> Option<Finding> {
        let threshold = time(self.profile.run.slow?.threshold_ns as f64);
        let causes: Vec<_> = self
            .causes()
            .iter()
            .map(|(cause, calls)| format!("{cause} ({})", count(calls.len() as u64)))
            .collect();
        let text = match self.profile.slow_counts.values().sum() {
            0 => format!("No traced call took {threshold}."),
            all => format!(
                "{} took over {threshold}. Their time went mostly to {}.",
                plural(all, "call", "calls"),
                causes.join(", ")
            ),
        };
        Some((f64::MAX, text))
    }

    pub(super) fn slow_calls(&self, out: &mut dyn Write) -> io::Result<()> {
        let calls = self.slowest_first();
        let Some(limits) = self.profile.run.slow.filter(|_| !calls.is_empty()) else { return Ok(()) };
        self.heading(
            out,
            &format!("Slow calls (CPU and Wall to within {})", time(limits.resolution_ns as f64)),
        )?;
        let mut table = Table::new(&[
            "Start?",
            "Wall",
            "CPU",
            "Run queue",
            "Lock",
            "Safepoint",
            "Other",
            "Method and thread",
        ]);
        for call in calls.iter().take(ROWS) {
            let parts = parts(call.times).map(|(_, ns)| cell(ns > 0, time(ns as f64)));
            let cells =
                [call.start_ns, call.times.wall_ns()].map(|ns| time(ns as f64)).into_iter().chain(parts);
            table.row(cells.collect::<Vec<_>>(), move |width| shorten(&self.call_title(call), width));
        }
        table.write(self.width, out)?;
        more(out, calls.len(), ROWS)?;
        let unkept = self.profile.slow_counts.values().sum::<u64>().saturating_sub(calls.len() as u64);
        if unkept > 0 {
            self.paragraph(
                out,
                "  ",
                &format!("{} faster ones were only counted (see --slowest).", count(unkept)),
            )?;
        }
        for (cause, calls) in self.causes() {
            self.heading(
                out,
                &format!(
                    "The slowest of {} by {cause}, at {}",
                    plural(calls.len() as u64, "call", "calls"),
                    time(calls[0].start_ns as f64)
                ),
            )?;
            self.call_tree(calls[0], out)?;
        }
        Ok(())
    }

    fn call_title(&self, call: &SlowCall) -> String {
        let ending = if call.is_running {
            " (still running)"
        } else if call.threw == Some(true) {
            " (threw)"
        } else {
            ""
        };
        format!("{}{ending} on {}", self.names.short(call.method, self.width), self.thread_name(call.thread))
    }

    fn call_tree(&self, call: &SlowCall, out: &mut dyn Write) -> io::Result<()> {
        let (branches, whole) = (tree(self.profile, call), call.times.wall_ns() as f64);
        let shown = |at: usize| {
            branches[at]
                .children
                .iter()
                .copied()
                .filter(|&child| branches[child].ns as f64 >= NOTABLE * whole)
                .collect::<Vec<_>>()
        };
        let is_own = |at: usize| matches!(branches[at].step, Step::Method(method) if self.method(method).is_application());
        let (mut pending, mut rows) = (vec![(0, 0, true)], 0..TREE_ROWS);
        while let Some((at, depth, is_entered)) = pending.pop() {
            let (branch, children) = (&branches[at], shown(at));
            // Of a chain of the JDK's frames that only passes the time on, the first will do.
            let is_shown = is_entered || is_own(at) || children.len() != 1;
            let label = match branch.step {
                Step::Method(_) if at == 0 => self.call_title(call),
                Step::Method(method) => self.names.short(method, self.width),
                Step::Activity(activity) => format!("[{}]", self.activity(activity)),
            };
            let is_shown = is_shown && !label.contains("$$Lambda");
            if is_shown && rows.next().is_some() {
                let lead = format!(
                    "{:>8}{:>9}  {}",
                    percent(branch.ns as f64, whole),
                    time(branch.ns as f64),
                    " ".repeat(depth.min(20))
                );
                let below = " ".repeat(lead.len() + 1);
                writeln!(
                    out,
                    "{}",
                    textwrap::fill(
                        &label,
                        textwrap::Options::new(self.width).initial_indent(&lead).subsequent_indent(&below)
                    )
                )?;
            }
            let is_fork = children.len() > 1;
            pending.extend(
                children
                    .into_iter()
                    .rev()
                    .map(|child| (child, depth + usize::from(is_shown), is_own(at) || at == 0 || is_fork)),
            );
        }
        let callers = self.profile.stack(call.stack).next().and_then(|frame| frame.parent);
        callers.map_or(Ok(()), |callers| self.stack(out, "  ", "called from", Some(callers)))
    }

    pub(super) fn latencies(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut methods: Vec<_> = self.profile.latencies.iter().collect();
        if methods.is_empty() {
            return Ok(());
        }
        methods.sort_by_key(|&(&id, _)| Reverse(self.figures(id).total.wall_ns() as u64));
        self.heading(out, "Time of each call, with the probes of its traced callees")?;
        let mut table = Table::new(&["Calls", "Clock", "p50", "p90", "p99", "Max", "Method"]);
        for &(&id, latency) in methods.iter().take(ROWS) {
            for (clock, times) in [("wall", &latency.wall), ("CPU", &latency.cpu)] {
                let spread = [times.percentile(50), times.percentile(90), times.percentile(99), times.max_ns]
                    .map(|ns| time(ns as f64));
                let cells =
                    [cell(clock == "wall", count(times.calls())), clock.into()].into_iter().chain(spread);
                table.row(cells.collect::<Vec<_>>(), move |width| {
                    cell(clock == "wall", self.names.long(id, width))
                });
            }
        }
        table.write(self.width, out)?;
        more(out, methods.len(), ROWS)?;
        for &(&id, latency) in methods.iter().take(HISTOGRAMS).filter(|(_, latency)| latency.wall.calls() > 1)
        {
            self.heading(out, &format!("Wall time of {}", self.names.long(id, self.width)))?;
            self.histogram(&latency.wall, out)?;
        }
        Ok(())
    }

    /// A row for each doubling that has a call.
    fn histogram(&self, times: &Histogram, out: &mut dyn Write) -> io::Result<()> {
        let mut rows = BTreeMap::<u32, u64>::new();
        for (&ns, &calls) in &times.counts {
            let row = rows.entry(ns.max(1).ilog2()).or_default();
            *row = row.saturating_add(calls);
        }
        let most = rows.values().copied().max().unwrap_or(1) as f64;
        let mut table = Table::new(&["From", "Calls", ""]);
        for (power, calls) in rows {
            let cells = [time(2f64.powi(power as i32)), count(calls)];
            table.row(cells, move |width| {
                "█".repeat((calls as f64 / most * BAR.min(width) as f64).ceil() as usize)
            });
        }
        table.write(self.width, out)
    }
}
