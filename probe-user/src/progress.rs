//! A status line at the foot of the terminal.
//!
//! It lies outside the scrolling region, so it cannot garble the output of a JVM that shares the terminal.

use crate::output::units;
use console::Term;
use std::time::{Duration, Instant};

const REDRAW: Duration = Duration::from_millis(500);

pub struct Progress {
    terminal: Term,
    started: Instant,
    limit: Option<Duration>,
    /// When the line was last drawn, and the terminal's height then.
    drawn: Option<(Instant, u16)>,
}

impl Progress {
    pub fn new(limit: Option<Duration>) -> Self {
        Self { terminal: Term::stderr(), started: Instant::now(), limit, drawn: None }
    }

    pub fn update(&mut self, gathered: impl FnOnce() -> (u64, &'static str)) {
        if !self.terminal.is_term()
            || console::is_dumb()
            || self.drawn.is_some_and(|(at, _)| at.elapsed() < REDRAW)
        {
            return;
        }
        let (rows, columns) = self.terminal.size();
        if self.drawn.is_none_or(|(_, height)| height != rows) {
            // Moves down and up again, to scroll if the cursor is on the last row, and then reserves that row.
            let _ =
                self.terminal.write_str(&format!("\x1bD\x1bM\x1b7\x1b[1;{}r\x1b8", rows.saturating_sub(1)));
        }
        let limit =
            self.limit.map(|limit| format!(" of {}", humantime::format_duration(limit))).unwrap_or_default();
        let elapsed = humantime::format_duration(Duration::from_secs(self.started.elapsed().as_secs()));
        let (count, things) = gathered();
        let line =
            format!("jvmprobe: {elapsed}{limit}, {} {things}; Ctrl-C for the report", units::count(count));
        let line = console::truncate_str(&line, usize::from(columns).saturating_sub(1), "");
        let _ = self.terminal.write_str(&format!("\x1b7\x1b[{rows};1H\x1b[2K{line}\x1b8"));
        self.drawn = Some((Instant::now(), rows));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((_, rows)) = self.drawn {
            let _ = self.terminal.write_str(&format!("\x1b7\x1b[r\x1b[{rows};1H\x1b[2K\x1b8"));
        }
    }
}
