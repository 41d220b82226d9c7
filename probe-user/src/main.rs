//! The `jvmprobe` binary. Data flows one way:
//!
//! ```text
//! target -> hotspot -> plan -> capture -> model -> ledger -> analysis -> output
//!                                 |          | ^
//!                              rewrite       v |
//!                                         recording
//! ```

mod analysis;
mod capture;
mod cli;
mod destination;
mod diff;
mod hotspot;
mod inspect;
mod ledger;
mod model;
mod output;
mod plan;
mod progress;
mod recording;
mod rewrite;
mod run;
mod serve;
mod session;
mod sparse;
mod target;
mod top;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use cli::{Options, Task};
use log::LevelFilter;
use std::{io::Write, process::ExitCode};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    let level = if options.verbose { LevelFilter::Debug } else { LevelFilter::Off };
    let mut logger = env_logger::Builder::new();
    logger
        .filter_module("aya", level.min(LevelFilter::Warn))
        .filter_module("jvmprobe", level)
        .filter_module("probe_ebpf", level)
        .init();
    match perform(&options).await {
        Ok(status) => status.into(),
        Err(error) => {
            say(&format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Returns the exit status.
async fn perform(options: &Options) -> Result<u8> {
    match &options.task {
        None => return run::run(options).await,
        Some(Task::Report(options)) => run::report(options)?,
        Some(Task::Diff(options)) => diff::run(options)?,
        Some(Task::Top(options)) => top::run(options).await?,
        Some(Task::Serve(options)) => serve::run(options).await?,
        Some(Task::Inspect(command)) => return command.run(),
        Some(Task::Completions { shell }) => {
            destination::print(|_, out| clap_complete::Generator::try_generate(shell, &built_command(), out))?
        }
        Some(Task::Manual { folder }) => clap_mangen::generate_to(Options::command(), folder)?,
    }
    Ok(0)
}

fn built_command() -> clap::Command {
    let mut command = Options::command().bin_name("jvmprobe");
    command.build();
    command
}

/// Writes a line to standard error. It may quote the JVM, and the terminal may be gone.
fn tell(line: &str) {
    let _ = std::io::stderr().write_all((output::printable(line) + "\n").as_bytes());
}

fn say(message: &str) {
    tell(&format!("jvmprobe: {message}"));
}

/// Property tests give the same result every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
