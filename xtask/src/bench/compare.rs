//! Tools take turns on the same work. Each figure is the median of all their readings, with the range.

use super::{Options, figure, median, peers::Tool, range, workload::Workload};
use anyhow::Result;
use jvmprobe_tests::setup;

/// JFR has method timing from this version.
const FIRST_WITH_JFR: u32 = 25;

/// Each tool's readings, for each number of threads.
fn take_turns(
    workload: Workload,
    tools: &[Tool],
    (version, size, stages): (u32, u32, usize),
    rounds: u32,
) -> Result<Vec<Vec<Vec<f64>>>> {
    let (jdk, mut all) = (setup::jdk(version)?, vec![vec![Vec::new(); tools.len()]; stages]);
    for round in 1..=rounds {
        for (index, tool) in tools.iter().enumerate() {
            let stages = tool.measure(workload, &jdk, size, stages)?;
            eprintln!("{workload}, round {round}: {tool}: {stages:.1?} ns");
            for (all, readings) in all.iter_mut().zip(stages) {
                all[index].extend(readings.iter().map(|ns| ns / workload.unit().1));
            }
        }
    }
    Ok(all)
}

fn cell(readings: &[f64]) -> String {
    format!("{} ({})", figure(median(readings)), range(readings))
}

/// Every call counted, by jvmprobe and by its peers. Only the smallest size goes on to more threads.
pub fn with_peers(workload: Workload, options: &Options) -> Result<()> {
    println!(
        "\n| {workload}, {} | Untraced | jvmprobe | JFR | async-profiler | Slowdown | Adds less by |",
        workload.unit().0
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for &version in &options.jdk {
        let peers = [
            (version >= FIRST_WITH_JFR).then_some(Tool::Jfr),
            options.async_profiler.clone().map(Tool::AsyncProfiler),
        ];
        let tools: Vec<_> = [Tool::Untraced, Tool::Weave(&[])]
            .into_iter()
            .chain(peers.clone().into_iter().flatten())
            .collect();
        for &size in options.size.iter().filter(|&&size| size == 1 || workload != Workload::Calls) {
            let stages = if size == 1 { workload.threads().len() } else { 1 };
            let all = take_turns(workload, &tools, (version, size, stages), options.rounds)?;
            for (threads, readings) in workload.threads().iter().zip(all) {
                let mut theirs = readings[2..].iter();
                let cells = peers.each_ref().map(|peer| {
                    peer.as_ref().and_then(|_| theirs.next()).map_or("-".into(), |times| cell(times))
                });
                let (untraced, ours) = (median(&readings[0]), median(&readings[1]));
                let cheapest = readings[2..].iter().map(|times| median(times)).reduce(f64::min);
                let lead = cheapest
                    .map_or("-".into(), |theirs| format!("{:.1}x", (theirs - untraced) / (ours - untraced)));
                println!(
                    "| JDK {version}, size {size}, threads {threads} | {} | {} | {} | {:.1}x | {lead} |",
                    cell(&readings[0]),
                    cell(&readings[1]),
                    cells.join(" | "),
                    ours / untraced
                );
            }
        }
    }
    Ok(())
}

/// One row for each tool, against the first.
pub fn in_rows(workload: Workload, version: u32, tools: &[Tool], stages: usize, rounds: u32) -> Result<()> {
    let all = take_turns(workload, tools, (version, 1, stages), rounds)?;
    let titles: String =
        workload.threads()[..stages].iter().map(|threads| format!(" Threads {threads} |")).collect();
    println!("\n| {workload}, JDK {version}, {} |{titles} Against the first |", workload.unit().0);
    println!("|---|{}", "--:|".repeat(stages + 1));
    for (index, tool) in tools.iter().enumerate() {
        let cells: Vec<_> = all.iter().map(|readings| cell(&readings[index])).collect();
        println!("| {tool} | {} | {:.2}x |", cells.join(" | "), median(&all[0][index]) / median(&all[0][0]));
    }
    Ok(())
}
