//! One run from start to end: find the JVM, trace it, report.

use crate::{
    analysis::Analysis,
    capture::{Capture, HELPER_LIBRARY, Helper, POLL_INTERVAL},
    cli::Options,
    destination::{self, ReportFile},
    hotspot::Jvm,
    model::Profile,
    plan::{Plan, Selection},
    progress::Progress,
    say,
    target::{self, Target, launch},
};
use anyhow::{Result, bail};
use std::{future::pending, sync::Arc, time::Duration};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{self, MissedTickBehavior},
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
            (trace(capture, &target, options, &mut stop).await, None)
        }
        (None, Some((program, arguments))) => {
            let (mut launched, socket) = launch::launch(program, arguments, HELPER_LIBRARY)?;
            let Ok(helper) = Helper::greet(socket) else {
                say("the JVM ended before it ran any Java code");
                return launched.wait();
            };
            let target = Target::open(launched.pid())?;
            match Jvm::inspect(&target).and_then(|jvm| start(&target, jvm, Some(helper), options)) {
                Ok(capture) => (trace(capture, &target, options, &mut stop).await, Some(launched)),
                Err(error) => {
                    launched.kill();
                    return Err(error);
                }
            }
        }
        (None, None) => bail!("give --pid PID, or a command after --"),
    };

    let analysis = profile.as_ref().ok().map(Analysis::of);
    let mut written = Ok(());
    for (file, analysis) in files.iter_mut().zip(analysis.iter().cycle()) {
        written = written.and(file.write(analysis, &options.focus));
    }
    let status = launched.as_mut().map_or(Ok(0), launch::Launched::wait)?;
    // A report that could not be saved is printed, so that the run is not lost.
    if let Some(analysis) = analysis.filter(|_| files.is_empty() || written.is_err()) {
        destination::print(&analysis, &options.focus)?;
    }
    profile.and(written).map(|()| status)
}

fn start<'a>(
    target: &'a Target,
    jvm: Jvm,
    waiting: Option<Helper>,
    options: &Options,
) -> Result<Capture<'a>> {
    let selection = Selection { include: options.trace.clone(), exclude: options.exclude.clone() };
    let plan = Plan::new(&jvm, selection, options.max_contexts, options.rate)?;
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

async fn trace(
    mut capture: Capture<'_>,
    target: &Target,
    options: &Options,
    stop: &mut Stop,
) -> Result<Profile> {
    let dying = Arc::clone(&capture.dying);
    let mut deadline = std::pin::pin!(async {
        match options.duration {
            Some(duration) => time::sleep(duration).await,
            None => pending().await,
        }
    });
    let mut ticks = time::interval(POLL_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut progress = Progress::new(options.duration);
    loop {
        tokio::select! {
            () = &mut deadline => break,
            () = stop.requested() => break,
            () = dying.notified() => break,
            _ = ticks.tick() => {
                if !capture.poll() || target.exits_within(Duration::ZERO) {
                    break;
                }
                progress.update(|| capture.progress());
            }
        }
    }
    drop(progress);
    capture.finish()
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
