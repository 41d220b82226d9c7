//! The `jvmprobe` binary. Data flows one way:
//!
//! ```text
//! target -> hotspot -> plan -> capture -> model -> ledger -> analysis -> output
//!                                 |
//!                              rewrite
//! ```

mod analysis;
mod capture;
mod cli;
mod destination;
mod hotspot;
mod ledger;
mod model;
mod output;
mod plan;
mod progress;
mod rewrite;
mod run;
mod target;

use clap::Parser;
use log::LevelFilter;
use std::{io::Write, process::ExitCode};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = cli::Options::parse();
    let level = if options.verbose { LevelFilter::Debug } else { LevelFilter::Off };
    let mut logger = env_logger::Builder::new();
    logger
        .filter_module("aya", level.min(LevelFilter::Warn))
        .filter_module("jvmprobe", level)
        .filter_module("probe_ebpf", level)
        .init();
    match run::run(&options).await {
        Ok(status) => status.into(),
        Err(error) => {
            say(&format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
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
