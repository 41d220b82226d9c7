//! Runs jvmprobe and its peers on the same work, in turns, and prints ratios of medians as Markdown.

mod budget;
mod compare;
mod peers;
mod sampling;
mod start_up;
mod views;
mod waits;
pub mod workload;

use anyhow::Result;
use jvmprobe_tests::setup;
use peers::Tool;
use std::{env, path::PathBuf};
use workload::Workload;

/// Runs as users make them, on one handler and under the default budget.
const EVERYDAY: [&[&str]; 6] = [
    &[],
    &["--alloc"],
    &["--trace", "Sql::transaction"],
    &["--trace", "Sql::transaction", "--slow", "50ms"],
    &["--trace", "Sql::transaction", "--latency"],
    &["--trace", "Sql::transaction", "--objects"],
];

#[derive(clap::Args)]
pub struct Options {
    /// The folder of an async-profiler 4.2 or later, with bin/asprof and lib/libasyncProfiler.so
    #[arg(long, value_name = "FOLDER")]
    async_profiler: Option<PathBuf>,
    /// How often each tool takes its turn
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The JDK versions on which whole programs are traced
    #[arg(long, value_delimiter = ',', default_values_t = [17, 25])]
    jdk: Vec<u32>,
    /// The sizes of their work
    #[arg(long, value_delimiter = ',', default_values_t = [1, 10], value_parser = clap::value_parser!(u32).range(1..))]
    size: Vec<u32>,
    /// How long each recording, `top` and `serve` runs in the watching part
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u64).range(1..=1440))]
    minutes: u64,
    /// Run only these parts
    #[arg(value_enum)]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Sampling,
    Waits,
    Budget,
    Calls,
    H2,
    Javac,
    Tomcat,
    Clojure,
    Timing,
    Options,
    Usdt,
    StartUp,
    Rendering,
    Watching,
}

pub fn run(options: &Options) -> Result<()> {
    if !setup::is_root() {
        crate::build()?;
        setup::jdk(25)?;
        return setup::run(setup::as_root(env::current_exe()?).args(env::args_os().skip(1)));
    }
    if env::var_os("SUDO_UID").is_none() {
        crate::build()?;
    }
    let wants = |part| options.parts.is_empty() || options.parts.contains(&part);
    if wants(Part::Sampling) {
        sampling::run(options.async_profiler.as_deref())?;
    }
    if wants(Part::Waits) {
        waits::run(options.rounds)?;
    }
    if wants(Part::Budget) {
        budget::run()?;
    }
    for (part, workload) in [
        (Part::Calls, Workload::Calls),
        (Part::H2, Workload::H2),
        (Part::Javac, Workload::Javac),
        (Part::Tomcat, Workload::Tomcat),
        (Part::Clojure, Workload::Clojure),
    ] {
        if wants(part) {
            compare::with_peers(workload, options)?;
        }
    }
    if wants(Part::Timing) {
        let ours = [&["--slow", "50ms"][..], &["--latency"], &["--objects"]].map(Tool::Weave);
        let peers = [Tool::Jfr].into_iter().chain(options.async_profiler.clone().map(Tool::AsyncProfiler));
        compare::in_rows(Workload::Calls, 25, &peers.chain(ours).collect::<Vec<_>>(), 2, options.rounds)?;
    }
    if wants(Part::Options) {
        let tools: Vec<_> = [Tool::Untraced].into_iter().chain(EVERYDAY.map(Tool::Jvmprobe)).collect();
        compare::in_rows(Workload::H2, 25, &tools, 1, options.rounds)?;
    }
    if wants(Part::Usdt) {
        setup::package("bpftrace", "/usr/bin/bpftrace")?;
        let tools = [Tool::EmptyProbes, Tool::ProbesOn, Tool::Usdt, Tool::Bpftrace];
        compare::in_rows(Workload::Calls, 17, &tools, 1, options.rounds)?;
    }
    if wants(Part::StartUp) {
        start_up::run(options.rounds)?;
    }
    if wants(Part::Rendering) {
        views::rendering(options.rounds)?;
    }
    if wants(Part::Watching) {
        views::watching(options.minutes)?;
    }
    Ok(())
}

pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

fn figure(value: f64) -> String {
    format!("{value:.*}", if value < 10.0 { 2 } else { usize::from(value < 100.0) })
}

fn range(values: &[f64]) -> String {
    let [least, most] =
        [f64::min, f64::max].map(|pick| figure(values.iter().copied().reduce(pick).unwrap_or(0.0)));
    format!("{least} to {most}")
}
