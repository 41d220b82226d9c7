//! The answer, and what was run.

use super::{Report, SELF};
use crate::{
    model::Source,
    output::{
        names::{printable, shorten},
        units::{count, percent, plural, time},
    },
};
use std::io::{self, Write};

impl Report<'_> {
    pub(super) fn summary(&self, out: &mut dyn Write) -> io::Result<()> {
        let profile = self.profile;
        let mut findings = vec![(profile.cpu_ns() as f64, self.answer())];
        findings.extend(self.deadlock_findings());
        findings.extend(
            [self.slow_finding(), self.leak_finding(), self.lock_finding(), self.allocation_finding()]
                .into_iter()
                .flatten(),
        );
        findings.extend(self.safepoint_findings());
        findings.sort_by(|a, b| b.0.total_cmp(&a.0));
        findings.iter().try_for_each(|(_, finding)| self.paragraph(out, "", finding))?;
        profile.run.notes.iter().try_for_each(|note| self.paragraph(out, "", note))?;

        let version =
            profile.run.jvm.version.as_ref().map(|version| format!(", JDK {version}")).unwrap_or_default();
        let command = profile.run.jvm.command.get(1..).unwrap_or_default().join(" ");
        let jvm = printable(&format!("{}{version}: {command}", profile.run.jvm.pid));
        writeln!(out)?;
        let mut row = |title: &str, text: &str| {
            writeln!(out, "  {title:8}{}", shorten(text, self.width.saturating_sub(10)))
        };
        row("JVM", &jvm)?;

        let [duration, all, traced, probes] = [
            profile.duration_ns as f64,
            profile.cpu_ns() as f64,
            self.whole_ns,
            match profile.run.source {
                Source::Weave => self.analysis.methods.iter().map(|method| method.probes_ns).sum(),
                _ => profile.overhead.probes_ns as f64,
            },
        ]
        .map(time);
        if let Some(walks) = profile.walks.filter(|_| profile.run.source == Source::Sample) {
            let whole = percent(walks.whole as f64, walks.java as f64);
            let whole =
                if walks.java > 0 { format!("; {whole} of Java stacks are whole") } else { String::new() };
            row("Sampled", &format!("{duration}: {}{whole}", plural(walks.samples, "sample", "samples")))?;
            return row(
                "CPU",
                &format!(
                    "{all}, or {:.2} cores",
                    profile.cpu_ns() as f64 / profile.duration_ns.max(1) as f64
                ),
            );
        }
        let called = count(self.analysis.methods.iter().filter(|method| method.calls > 0).count() as u64);
        let of = profile.run.woven.map(|woven| format!(" of {}", count(woven.into()))).unwrap_or_default();
        row(
            "Traced",
            &format!(
                "{duration}: {} to {called}{of} methods",
                plural(self.analysis.calls(), "call", "calls")
            ),
        )?;
        let relation = if profile.run.source == Source::Usdt { "and" } else { "of which" };
        row("CPU", &format!("{all}: {traced} in traced calls, {relation} {probes} in probes"))?;
        let budget = profile
            .run
            .budget
            .map(|share| format!(", with a budget of {}", percent(share, 1.0)))
            .unwrap_or_default();
        match profile.cost() {
            (ns, Some(share)) => row(
                "Cost",
                &format!("about {}, or {} of all CPU time{budget}", time(ns as f64), percent(share, 1.0)),
            ),
            (_, None) => Ok(()),
        }
    }

    fn answer(&self) -> String {
        let profile = self.profile;
        match (self.ranked(SELF).first(), profile.run.woven) {
            (Some(&id), _) if self.whole_ns > 0.0 => {
                let figures = self.figures(id);
                let (name, cpu, share) = (
                    self.names.long(id, self.width),
                    time(figures.self_cpu.ns),
                    percent(figures.self_cpu.ns, self.whole_ns),
                );
                let calls = if figures.calls > 0 && !self.method(id).partial {
                    format!(" in {}", plural(figures.calls, "call", "calls"))
                } else {
                    String::new()
                };
                let whole = if profile.run.source == Source::Sample {
                    "the JVM's CPU time"
                } else {
                    "the CPU time in traced calls"
                };
                format!("Most CPU went to {name}: {cpu}{calls}, {share} of {whole}.")
            }
            _ if profile.run.source == Source::Sample => {
                "The JVM was idle: it used too little CPU to be sampled.".into()
            }
            (Some(_), _) => "The traced methods used too little CPU to measure.".into(),
            (None, Some(0)) if profile.run.skipped.is_empty() => "No method matched.".into(),
            (None, Some(0)) => "None of the matching methods could be traced.".into(),
            (None, Some(woven)) => {
                format!("{} matched, but none was called.", plural(woven.into(), "method", "methods"))
            }
            (None, None) => "No method was called.".into(),
        }
    }
}
