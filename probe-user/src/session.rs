//! Traces one JVM until told to stop, and hands on its chunks. A report, `top` and `serve` all start here.

use crate::{
    capture::{Capture, Helper},
    hotspot::Jvm,
    model::Chunk,
    plan::{Plan, Request},
    say,
    target::Target,
};
use anyhow::{Context, Result};
use std::{sync::Arc, thread::JoinHandle};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::oneshot,
    time,
};

/// `until` ends the line that says what is traced. `waiting` is the helper of a JVM that is only starting.
pub fn start<'a>(
    target: &'a Target,
    jvm: Jvm,
    waiting: Option<Helper>,
    request: &Request,
    until: &str,
) -> Result<Capture<'a>> {
    let plan = Plan::new(&jvm, request)?;
    let is_starting = waiting.is_some();
    let mut capture = Capture::start(target, jvm, &plan, waiting)?;
    capture.warnings().iter().for_each(|warning| say(warning));
    crate::tell(&format!("Tracing {} in JVM {} {until}.", capture.subject(), target.pid));
    if is_starting {
        capture.release()?;
    }
    Ok(capture)
}

/// Ends with `stop` or with the JVM, and leaves the JVM as it was found.
pub async fn follow(mut capture: Capture<'_>, stop: impl Future, mut each: impl FnMut(Chunk)) {
    let dying = Arc::clone(&capture.dying);
    let mut stop = std::pin::pin!(stop);
    loop {
        tokio::select! {
            _ = &mut stop => break,
            () = dying.notified() => break,
            () = time::sleep(capture.poll_interval()) => {
                capture.poll().into_iter().for_each(&mut each);
                if capture.has_ended() {
                    break;
                }
            }
        }
    }
    each(capture.finish());
}

/// A session on a thread of its own, so that a JVM that is slow to answer holds up nothing else.
pub struct Background {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Background {
    /// Returns once tracing has begun. `each` is given `None` when it has ended.
    pub fn start(
        target: Target,
        request: Request,
        until: &'static str,
        mut each: impl FnMut(Option<Chunk>) + Send + 'static,
    ) -> Result<Self> {
        let (stop, stopped) = oneshot::channel();
        let (report, outcome) = std::sync::mpsc::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let thread = std::thread::Builder::new().spawn(move || {
            runtime.block_on(async {
                match Jvm::inspect_running(&target).and_then(|jvm| start(&target, jvm, None, &request, until))
                {
                    Ok(capture) => {
                        let _ = report.send(Ok(()));
                        follow(capture, stopped, |chunk| each(Some(chunk))).await;
                        each(None);
                    }
                    Err(error) => drop(report.send(Err(error))),
                }
            });
        })?;
        let session = Self { stop: Some(stop), thread: Some(thread) };
        outcome.recv().context("tracing ended before it began")?.map(|()| session)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        drop(self.stop.take());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Listening starts early, so that a signal during the attach leaves nothing half done.
pub struct Stop {
    interrupt: Signal,
    terminate: Signal,
}

impl Stop {
    pub fn listen() -> Result<Self> {
        Ok(Self { interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
    }

    pub async fn requested(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}
