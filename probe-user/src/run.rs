//! One run from start to end: find the JVM, trace it, report. A recording takes the same path.

use crate::{
    capture::{Capture, HELPER_LIBRARY, Helper},
    cli::{Options, Report},
    destination::Destinations,
    hotspot::Jvm,
    ledger::Ledger,
    model::Profile,
    output::Findings,
    progress::Progress,
    recording, say,
    session::{self, Stop},
    target::{self, Target, launch},
};
use anyhow::{Result, bail};
use std::time::Duration;

/// Returns the exit status.
pub async fn run(options: &Options) -> Result<u8> {
    let running = options.pid.map(Target::open).transpose()?;
    target::require_privileges()?;
    let mut destinations = Destinations::open(&options.reports, None)?;
    let mut stop = Stop::listen()?;
    let request = options.tracing.request();
    let until = match options.duration {
        Some(duration) => format!("for {}", humantime::format_duration(duration)),
        None if running.is_some() => "until Ctrl-C".into(),
        None => "until it exits".into(),
    };

    let (profile, mut launched) = match (running, options.command.split_first()) {
        (Some(target), _) => {
            let capture = session::start(&target, Jvm::inspect_running(&target)?, None, &request, &until)?;
            (trace(capture, options.duration, &mut stop, &mut destinations).await, None)
        }
        (None, Some((program, arguments))) => {
            let (mut launched, socket) = launch::launch(program, arguments, HELPER_LIBRARY)?;
            let Ok(helper) = Helper::greet(socket) else {
                say("the JVM ended before it ran any Java code");
                return launched.wait();
            };
            let target = Target::open(launched.pid())?;
            match Jvm::inspect(&target)
                .and_then(|jvm| session::start(&target, jvm, Some(helper), &request, &until))
            {
                Ok(capture) => {
                    (trace(capture, options.duration, &mut stop, &mut destinations).await, Some(launched))
                }
                Err(error) => {
                    launched.kill();
                    return Err(error);
                }
            }
        }
        (None, None) => bail!("give --pid PID, or a command after --"),
    };

    let findings = Findings::of(&profile);
    destinations.save(&findings);
    let status = launched.as_mut().map_or(Ok(0), launch::Launched::wait)?;
    destinations.conclude(&findings).map(|()| status)
}

async fn trace(
    capture: Capture<'_>,
    duration: Option<Duration>,
    stop: &mut Stop,
    destinations: &mut Destinations<'_>,
) -> Profile {
    let (mut ledger, mut progress) = (Ledger::default(), Progress::new(duration));
    let end = tokio::time::timeout(duration.unwrap_or(Duration::MAX), stop.requested());
    session::follow(capture, end, |chunk| {
        destinations.record(&chunk);
        ledger.define(chunk.definitions);
        progress.update(&ledger, &chunk.figures);
        ledger.count(chunk.figures);
    })
    .await;
    drop(progress);
    ledger.profile()
}

pub fn report(options: &Report) -> Result<()> {
    let mut destinations = Destinations::open(&options.reports, Some(&options.recording))?;
    let mut ledger = Ledger::default();
    recording::replay(&options.recording, &options.filter(), |chunk| {
        destinations.record(&chunk);
        ledger.add(chunk);
    })?;
    let profile = ledger.profile();
    drop(ledger);
    let findings = Findings::of(&profile);
    destinations.save(&findings);
    destinations.conclude(&findings)
}
