//! Where each thread's time went, and who started which.

use super::{Finding, Report, cell, more};
use crate::{
    analysis::threads::{by_starting_site, family_tree, methods_by_thread},
    output::{
        names::{printable, shorten},
        table::Table,
        units::{count, percent, plural, time},
    },
};
use std::{
    cmp::Reverse,
    io::{self, Write},
};

const ROWS: usize = 10;
const FAMILY_ROWS: usize = 15;
const SITES: usize = 3;
/// Fewer are more likely a pool that is filling.
const LEAKED: u64 = 10;

impl Report<'_> {
    pub(super) fn leak_finding(&self) -> Option<Finding> {
        let brood =
            by_starting_site(self.profile).into_iter().next().filter(|brood| brood.alive >= LEAKED)?;
        self.profile.application_frame(brood.start)?;
        let (place, started, alive) = (self.place(brood.start), count(brood.count), count(brood.alive));
        let text =
            format!("Threads are piling up: {place} started {started}, and {alive} of them are still alive.");
        (2 * brood.alive > brood.count).then_some((f64::MAX, text))
    }

    pub(super) fn threads(&self, out: &mut dyn Write) -> io::Result<()> {
        let profile = self.profile;
        let mut threads: Vec<_> =
            (0..).zip(&profile.threads).filter(|(_, thread)| thread.times.cpu_ns > 0).collect();
        if threads.is_empty() {
            return Ok(());
        }
        threads.sort_by_key(|(_, thread)| Reverse(thread.times.cpu_ns));
        let started = profile.threads.iter().filter(|thread| thread.started_ns.is_some()).count() as u64;
        let older = profile.threads.len() as u64 - started;
        self.heading(
            out,
            &format!(
                "Threads by CPU ({} older than the run, {} started in it)",
                count(older),
                count(started)
            ),
        )?;
        let (all, methods) = (profile.cpu_ns() as f64, methods_by_thread(profile));
        let mut table = Table::new(&[
            "Share",
            "CPU",
            "Run queue?",
            "Locks?",
            "Blocked?",
            "Tid",
            "Thread, and its hottest method",
        ]);
        for &(id, thread) in threads.iter().take(ROWS) {
            let times = thread.times;
            let [cpu, queued, locks, blocked] =
                [times.cpu_ns, times.run_queue_ns, times.lock_ns, times.blocked_ns()]
                    .map(|ns| cell(ns > 0, time(ns as f64)));
            let cells =
                [percent(times.cpu_ns as f64, all), cpu, queued, locks, blocked, thread.tid.to_string()];
            let state = if thread.ended_ns.is_none() { "" } else { " (ended)" };
            let hottest = methods.get(&id).and_then(|methods| methods.first()).map(|&(method, _)| method);
            table.row(cells, move |width| {
                let name = shorten(&printable(&thread.name), width - state.len()) + state;
                let room = width.saturating_sub(console::measure_text_width(&name) + 2);
                hottest
                    .filter(|_| room >= 12)
                    .map_or(name.clone(), |method| format!("{name}: {}", self.names.short(method, room)))
            });
        }
        table.write(self.width, out)?;
        more(out, threads.len(), ROWS)
    }

    pub(super) fn families(&self, out: &mut dyn Write) -> io::Result<()> {
        let broods = family_tree(self.profile);
        if broods.len() == 1 {
            return Ok(());
        }
        self.heading(out, "Who started which threads")?;
        let mut table = Table::new(&["Started", "Alive", "CPU", "Thread, and where it was started"]);
        let mut pending: Vec<_> = broods[0].children.iter().rev().map(|&child| (child, 0)).collect();
        for _ in 0..FAMILY_ROWS {
            let Some((index, depth)) = pending.pop() else { break };
            let brood = &broods[index];
            let others = if brood.count > 1 { " and others" } else { "" };
            let origin = if depth == 0 {
                ", older than the run".into()
            } else {
                format!("{others} at {}", self.place(brood.start))
            };
            let line = format!("{}{}{origin}", "  ".repeat(depth.min(8)), self.thread_name(brood.example));
            let cells = [
                cell(depth > 0, count(brood.count)),
                cell(depth > 0, count(brood.alive)),
                time(brood.cpu_ns as f64),
            ];
            table.row(cells, move |width| shorten(&line, width));
            pending.extend(brood.children.iter().rev().map(|&child| (child, depth + 1)));
        }
        table.write(self.width, out)?;
        more(out, broods.len() - 1, FAMILY_ROWS)?;
        for site in by_starting_site(self.profile).iter().take(SITES).filter(|site| site.count > 1) {
            let lead =
                format!("{}, {} alive, from", plural(site.count, "thread", "threads"), count(site.alive));
            self.stack(out, "  ", &lead, site.start)?;
        }
        Ok(())
    }
}
