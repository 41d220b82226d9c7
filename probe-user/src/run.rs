//! One run from start to end: find the JVM, trace it, report.

use crate::{
    analysis::Analysis,
    capture::{Capture, HELPER_LIBRARY, Helper},
    cli::Options,
    destination::{self, ReportFile},
    hotspot::Jvm,
    ledger::Ledger,
    model::{Profile, Source},
    plan::Plan,
    progress::Progress,
    say,
    target::{self, Target, launch},
};
use anyhow::{Result, bail};
use std::{future::pending, sync::Arc};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time,
};

/// Returns the exit status.
pub async fn run(options: &Options) -> Result<u8> {
    let running = options.pid.map(Target::open).transpose()?;
    target::require_privileges()?;
    let files = options.output.iter().map(|(path, format)| ReportFile::open(path, *format));
    let mut files = files.collect::<Result<Vec<_>>>()?;
    let mut stop = Stop::listen()?;

    let (profile, mut launched) = match (running, options.command.split_first()) {
        (Some(target), _) => {
            let capture = start(&target, Jvm::inspect_running(&target)?, None, options)?;
            (trace(capture, options, &mut stop).await, None)
        }
        (None, Some((program, arguments))) => {
            let (mut launched, socket) = launch::launch(program, arguments, HELPER_LIBRARY)?;
            let Ok(helper) = Helper::greet(socket) else {
                say("the JVM ended before it ran any Java code");
                return launched.wait();
            };
            let target = Target::open(launched.pid())?;
            match Jvm::inspect(&target).and_then(|jvm| start(&target, jvm, Some(helper), options)) {
                Ok(capture) => (trace(capture, options, &mut stop).await, Some(launched)),
                Err(error) => {
                    launched.kill();
                    return Err(error);
                }
            }
        }
        (None, None) => bail!("give --pid PID, or a command after --"),
    };

    let analysis = Analysis::of(&profile);
    let mut written = Ok(());
    for file in &mut files {
        written = written.and(file.write(&analysis, &options.focus));
    }
    let status = launched.as_mut().map_or(Ok(0), launch::Launched::wait)?;
    // A report that could not be saved is printed, so that the run is not lost.
    if files.is_empty() || written.is_err() {
        destination::print(&analysis, &options.focus)?;
    }
    written.map(|()| status)
}

fn start<'a>(
    target: &'a Target,
    jvm: Jvm,
    waiting: Option<Helper>,
    options: &Options,
) -> Result<Capture<'a>> {
    let plan = Plan::new(&jvm, &options.request())?;
    let is_starting = waiting.is_some();
    let mut capture = Capture::start(target, jvm, &plan, waiting)?;

    let until = match options.duration {
        Some(duration) => format!("for {}", humantime::format_duration(duration)),
        None if is_starting => "until it exits".into(),
        None => "until Ctrl-C".into(),
    };
    capture.warnings().iter().for_each(|warning| say(warning));
    crate::tell(&format!("Tracing {} in JVM {} {until}.", capture.subject(), target.pid));
    if is_starting {
        capture.release()?;
    }
    Ok(capture)
}

async fn trace(mut capture: Capture<'_>, options: &Options, stop: &mut Stop) -> Profile {
    let dying = Arc::clone(&capture.dying);
    let mut deadline = std::pin::pin!(async {
        match options.duration {
            Some(duration) => time::sleep(duration).await,
            None => pending().await,
        }
    });
    let (mut ledger, mut gathered, mut source) = (Ledger::default(), 0u64, Source::Sample);
    let mut progress = Progress::new(options.duration);
    loop {
        tokio::select! {
            () = &mut deadline => break,
            () = stop.requested() => break,
            () = dying.notified() => break,
            () = time::sleep(capture.poll_interval()) => {
                if let Some(chunk) = capture.poll() {
                    source = chunk.definitions.run.as_ref().map_or(source, |run| run.source);
                    let calls = chunk.figures.counts.iter().map(|(_, counts)| counts.calls);
                    let (start, things) = match source {
                        Source::Sample => (gathered + chunk.figures.walks.samples, "samples"),
                        _ => (gathered, "calls"),
                    };
                    gathered = calls.fold(start, u64::saturating_add);
                    progress.update(|| (gathered, things));
                    ledger.add(chunk);
                }
                if capture.has_ended() {
                    break;
                }
            }
        }
    }
    drop(progress);
    ledger.add(capture.finish());
    ledger.profile()
}

/// Listening starts early, so that a signal during the attach leaves nothing half done.
struct Stop {
    interrupt: Signal,
    terminate: Signal,
}

impl Stop {
    fn listen() -> Result<Self> {
        Ok(Self { interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
    }

    async fn requested(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}
