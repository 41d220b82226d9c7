//! Runs jvmprobe and its peers on the same work, in turns, and prints ratios of medians as Markdown.

mod budget;
mod peers;
mod sampling;
mod start_up;
mod views;
mod waits;
pub mod workload;

use anyhow::Result;
use jvmprobe_tests::setup;
use peers::Tool;
use std::{collections::BTreeMap, env, path::PathBuf};
use workload::Workload;

#[derive(clap::Args)]
pub struct Options {
    /// The folder of an async-profiler 4.2 or later, with bin/asprof and lib/libasyncProfiler.so
    #[arg(long, value_name = "FOLDER")]
    async_profiler: Option<PathBuf>,
    /// How often each tool takes its turn
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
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
    Clojure,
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
    let peers: Vec<_> =
        [Tool::Jfr].into_iter().chain(options.async_profiler.clone().map(Tool::AsyncProfiler)).collect();
    let timing: &[&[&str]] = &[&[], &["--slow", "50ms"], &["--latency"]];
    for (part, workload, ours) in [
        (Part::Calls, Workload::Calls, timing),
        (Part::H2, Workload::H2, &timing[..1]),
        (Part::Javac, Workload::Javac, &timing[..1]),
        (Part::Clojure, Workload::Clojure, &timing[..1]),
    ] {
        if wants(part) {
            let ours = ours.iter().map(|options| Tool::Weave(options));
            let tools: Vec<_> = [Tool::Untraced].into_iter().chain(peers.clone()).chain(ours).collect();
            let times = compare(workload, 25, &tools, options.rounds)?;
            let added: Vec<_> =
                tools.iter().zip(&times).skip(1).map(|(tool, time)| (tool, time - times[0])).collect();
            let (theirs, ours) = added.split_at(peers.len());
            for ((our_tool, our_time), (peer, their_time)) in
                ours.iter().flat_map(|ours| theirs.iter().map(move |theirs| (ours, theirs)))
            {
                println!("{our_tool} adds {:.1}x less time than {peer}.", their_time / our_time);
            }
        }
    }
    if wants(Part::Usdt) {
        setup::package("bpftrace", "/usr/bin/bpftrace")?;
        let tools = [Tool::ProbesOn, Tool::EmptyProbes, Tool::Usdt, Tool::Bpftrace];
        let times = compare(Workload::Calls, 17, &tools, options.rounds)?;
        println!(
            "jvmprobe takes {:.2}x the time of empty probes, and bpftrace {:.2}x.",
            times[2] / times[1],
            times[3] / times[1]
        );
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

/// Prints a table, and returns each tool's median time.
fn compare(workload: Workload, version: u32, tools: &[Tool], rounds: u32) -> Result<Vec<f64>> {
    let jdk = setup::jdk(version)?;
    let mut times = BTreeMap::<usize, Vec<f64>>::new();
    for round in 1..=rounds {
        for (index, tool) in tools.iter().enumerate() {
            let time = tool.measure(workload, &jdk)?;
            eprintln!("{workload}, round {round}: {tool}: {time:.1} ns");
            times.entry(index).or_default().push(time);
        }
    }
    println!(
        "\n| {workload}, JDK {version} | ns per {} | Range | Slowdown |\n|---|--:|--:|--:|",
        workload.unit()
    );
    let medians: Vec<_> = times.values().map(|times| median(times)).collect();
    for ((tool, times), time) in tools.iter().zip(times.values()).zip(&medians) {
        println!("| {tool} | {} | {} | {:.1}x |", figure(*time), range(times), time / medians[0]);
    }
    println!();
    Ok(medians)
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
