//! A status line at the foot of the terminal, and a line for each slow call as it happens.
//!
//! The status lies outside the scrolling region, so it cannot garble the output of a JVM that shares the terminal.

use crate::{
    analysis::slow,
    ledger::Ledger,
    model::{Figures, SlowCall, Source},
    output::units::{self, percent, time},
};
use console::Term;
use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

/// For each chunk. A terminal that is flooded would hold up tracing.
const SLOW_LINES: usize = 10;

pub struct Progress {
    terminal: Term,
    started: Instant,
    limit: Option<Duration>,
    /// Samples or calls, whichever the source gathers.
    gathered: u64,
    /// The terminal's height when the line was last drawn.
    drawn: Option<u16>,
}

impl Progress {
    pub fn new(limit: Option<Duration>) -> Self {
        Self { terminal: Term::stderr(), started: Instant::now(), limit, gathered: 0, drawn: None }
    }

    /// The ledger holds the names that `figures` refer to.
    pub fn update(&mut self, ledger: &Ledger, figures: &Figures) {
        if !self.terminal.is_term() {
            return;
        }
        slow_lines(ledger, &figures.slow_calls).iter().for_each(|line| crate::tell(line));
        let calls = figures.counts.iter().map(|(_, counts)| counts.calls);
        let (samples, things) = if ledger.run().source == Source::Sample {
            (figures.walks.samples, "samples")
        } else {
            (0, "calls")
        };
        self.gathered = calls.chain([samples]).fold(self.gathered, u64::saturating_add);
        if !console::is_dumb() {
            self.draw(things);
        }
    }

    fn draw(&mut self, things: &str) {
        let (rows, columns) = self.terminal.size();
        if self.drawn != Some(rows) {
            // Moves down and up again, to scroll if the cursor is on the last row, and then reserves that row.
            let _ =
                self.terminal.write_str(&format!("\x1bD\x1bM\x1b7\x1b[1;{}r\x1b8", rows.saturating_sub(1)));
        }
        let limit =
            self.limit.map(|limit| format!(" of {}", humantime::format_duration(limit))).unwrap_or_default();
        let elapsed = humantime::format_duration(Duration::from_secs(self.started.elapsed().as_secs()));

        let line = format!(
            "jvmprobe: {elapsed}{limit}, {} {things}; Ctrl-C for the report",
            units::count(self.gathered)
        );
        let line = console::truncate_str(&line, usize::from(columns).saturating_sub(1), "");
        let _ = self.terminal.write_str(&format!("\x1b7\x1b[{rows};1H\x1b[2K{line}\x1b8"));
        self.drawn = Some(rows);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(rows) = self.drawn {
            let _ = self.terminal.write_str(&format!("\x1b7\x1b[r\x1b[{rows};1H\x1b[2K\x1b8"));
        }
    }
}

/// The slowest of the calls, in the order in which they began.
fn slow_lines(ledger: &Ledger, calls: &[SlowCall]) -> Vec<String> {
    let mut shown: Vec<_> = calls.iter().collect();
    shown.sort_by_key(|call| Reverse(call.times.wall_ns()));
    shown.truncate(SLOW_LINES);
    shown.sort_by_key(|call| call.start_ns);
    let line = |call: &&SlowCall| {
        let (part, part_ns) = slow::cause(call.times);
        format!(
            "slow call at {:.3} s: {} in {} on \"{}\"; {part}: {}",
            call.start_ns as f64 / 1e9,
            time(call.times.wall_ns() as f64),
            ledger.method(call.method).map_or("?".into(), |method| method.qualified_name()),
            ledger.thread(call.thread).map_or("?", |thread| &thread.name),
            percent(part_ns as f64, call.times.wall_ns() as f64),
        )
    };
    let more =
        (calls.len() > SLOW_LINES).then(|| format!("and {} more slow calls", calls.len() - SLOW_LINES));
    shown.iter().map(line).chain(more).collect()
}
