//! A live view of the last seconds, in a terminal.

mod screen;
mod sheets;

use crate::{
    cli::Top,
    ledger::Ledger,
    model::{Chunk, Figures, Profile},
    session::{Background, Stop},
    target::{self, Target},
};
use anyhow::{Context, Result, ensure};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event},
};
use screen::Screen;
use std::{
    collections::VecDeque,
    io::{IsTerminal, stdin, stdout},
    sync::{Arc, Mutex, PoisonError},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, mpsc},
};

/// How many chunks are summed.
const WINDOW: usize = 5;

/// Filled by the tracing thread, so that a terminal that stalls makes nothing pile up.
#[derive(Default)]
struct Recent {
    ledger: Ledger,
    figures: VecDeque<Figures>,
    has_ended: bool,
}

impl Recent {
    fn add(&mut self, chunk: Option<Chunk>) {
        let Some(chunk) = chunk else { return self.has_ended = true };
        self.ledger.define(chunk.definitions);
        if self.figures.len() == WINDOW {
            self.figures.pop_front();
        }
        self.figures.push_back(chunk.figures);
    }

    fn profile(&mut self) -> Profile {
        self.ledger.window(self.figures.iter().cloned())
    }
}

/// Gives the terminal back however the view ends. A panic does so before its message, through ratatui's hook.
struct Terminal(DefaultTerminal);

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.0.show_cursor();
        let _ = ratatui::try_restore();
    }
}

pub async fn run(options: &Top) -> Result<()> {
    let target = Target::open(options.pid)?;
    ensure!(
        stdin().is_terminal() && stdout().is_terminal(),
        "top needs a terminal; for a report, use `jvmprobe --pid {} -d 10s`",
        options.pid
    );
    target::require_privileges()?;
    let (mut stop, mut hangup, mut quit) =
        (Stop::listen()?, signal(SignalKind::hangup())?, signal(SignalKind::quit())?);
    let shared = Arc::new((Mutex::new(Recent::default()), Notify::new()));
    let filled = Arc::clone(&shared);
    let _session = Background::start(target, options.tracing.request(), "until q", move |chunk| {
        filled.0.lock().unwrap_or_else(PoisonError::into_inner).add(chunk);
        filled.1.notify_one();
    })?;

    let terminal = ratatui::try_init().inspect_err(|_| ratatui::restore());
    let mut terminal = Terminal(terminal.context("cannot take over the terminal")?);
    let (sender, mut events) = mpsc::channel(16);
    std::thread::spawn(move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {});
    let mut screen = Screen::new(options.pid);
    loop {
        terminal.0.draw(|frame| screen.draw(frame)).context("the terminal is gone")?;
        tokio::select! {
            () = stop.requested() => break,
            _ = hangup.recv() => break,
            _ = quit.recv() => break,
            () = shared.1.notified(), if !screen.is_paused => {
                let mut recent = shared.0.lock().unwrap_or_else(PoisonError::into_inner);
                screen.has_ended = recent.has_ended;
                screen.show(recent.profile());
            }
            event = events.recv() => match event {
                None => break,
                Some(Event::Key(key)) if screen.press(key).is_break() => break,
                Some(_) => {}
            }
        }
    }
    Ok(())
}
