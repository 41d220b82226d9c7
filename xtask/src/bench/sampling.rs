//! The default run on real programs: how often it walks a whole stack, how well it agrees, and what it costs.

use super::{
    figure, median,
    start_up::memory,
    workload::{Workload, readings, settled},
};
use anyhow::{Context, Result};
use jvmprobe_tests::{Jvm, Report, Running, Tracer, setup};
use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

const SECONDS: usize = 20;
const DEFAULT_RATE: f64 = 100.0;
const BPF_STATISTICS: &str = "/proc/sys/kernel/bpf_stats_enabled";

pub fn run(async_profiler: Option<&Path>) -> Result<()> {
    let jdk = setup::jdk(17)?;
    let tick_ns = tick_ns(&Jvm::start(jdk.java().arg("Times"))?.0)?;
    println!("\nA timer interrupt costs {:.1} us.", tick_ns / 1e3);
    println!(
        "\n| JDK 17 | Whole stacks | Widest gap to async-profiler, points | ms to `Tracing` | Cost: timer + eBPF + loader | MB |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for workload in [Workload::H2, Workload::Javac, Workload::Clojure] {
        let flags = ["-XX:+UnlockDiagnosticVMOptions", "-XX:+DebugNonSafepoints"].map(String::from);
        let mut jvm = workload.start(&jdk, &flags)?;
        settled(&mut jvm)?;

        let start = |_| {
            let started = Instant::now();
            Tracer::attach(jvm.pid(), &[]).map(|_| started.elapsed().as_secs_f64() * 1e3)
        };
        let start_ms = median(&(0..9).map(start).collect::<Result<Vec<_>>>()?);

        let tracer = Tracer::attach(jvm.pid(), &[])?;
        let cost = cost(jvm.pid(), tracer.0.pid(), tick_ns, || {
            jvm.catch_up();
            readings(&mut jvm, SECONDS).map(drop)
        })?;
        let megabytes = memory(tracer.0.pid())? / 1e6;
        let whole = 100.0 * tracer.stop()?.whole_share();
        let gap = async_profiler.map(|home| widest_gap(home, &jvm)).transpose()?.map_or("-".into(), figure);
        println!("| {workload} | {whole:.2}% | {gap} | {start_ms:.0} | {cost} | {megabytes:.0} |");
    }
    Ok(())
}

/// What one interrupt takes from a busy thread: the time that this thread loses with a fast timer, less without.
pub fn tick_ns(idle_jvm: &Running) -> Result<f64> {
    const RATE: u32 = 5000;
    let lost_per_second = || {
        let (start, mut lost) = (Instant::now(), Duration::ZERO);
        let mut last = start;
        while last - start < Duration::from_secs(1) {
            let gap = std::mem::replace(&mut last, Instant::now());
            lost +=
                Some(last - gap).filter(|gap| (500..200_000).contains(&gap.as_nanos())).unwrap_or_default();
        }
        lost.as_nanos() as f64
    };
    let without = median(&[(); 3].map(|()| lost_per_second()));
    let _tracer = Tracer::attach(idle_jvm.pid(), &["--rate", &RATE.to_string()])?;
    Ok((median(&[(); 3].map(|()| lost_per_second())) - without) / f64::from(RATE))
}

/// Shares of the JVM's CPU time, once the loader has read its symbol tables.
pub fn cost(pid: u32, loader: u32, tick_ns: f64, work: impl FnOnce() -> Result<()>) -> Result<String> {
    std::thread::sleep(Duration::from_secs(8));
    let was_enabled = fs::read(BPF_STATISTICS)?;
    fs::write(BPF_STATISTICS, "1")?;
    let started = Instant::now();
    let clocks = || [cpu_ns(pid), program_ns(loader), cpu_ns(loader)];
    let before = clocks();
    let measured = work();
    let after = clocks();
    fs::write(BPF_STATISTICS, was_enabled)?;
    measured?;
    let [jvm, programs, loader] = [0, 1, 2].map(|clock| after[clock] - before[clock]);
    let ticks =
        DEFAULT_RATE * started.elapsed().as_secs_f64() * std::thread::available_parallelism()?.get() as f64;
    let [timer, programs, loader] = [ticks * tick_ns, programs, loader].map(|ns| 100.0 * ns / jvm);
    Ok(format!("{timer:.2} + {programs:.2} + {loader:.2} = {:.2}%", timer + programs + loader))
}

fn sum_over(folder: String, file: &str, number: impl Fn(&str) -> Option<f64>) -> f64 {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let texts = paths
        .filter_map(|path| fs::read_to_string(if file.is_empty() { path } else { path.join(file) }).ok());
    texts.filter_map(|text| number(&text)).sum()
}

fn cpu_ns(pid: u32) -> f64 {
    sum_over(format!("/proc/{pid}/task"), "schedstat", |text| text.split(' ').next()?.parse().ok())
}

fn program_ns(pid: u32) -> f64 {
    sum_over(format!("/proc/{pid}/fdinfo"), "", |text| {
        text.split_once("run_time_ns:")?.1.split_whitespace().next()?.parse().ok()
    })
}

/// Both sample at once. Compares the shares of self time of async-profiler's top 20 Java methods.
fn widest_gap(home: &Path, jvm: &Running) -> Result<f64> {
    let tracer = Tracer::attach(jvm.pid(), &[])?;
    let mut asprof = Command::new(home.join("bin/asprof"));
    asprof.args([
        "-e",
        "cpu",
        "-i",
        "3ms",
        "-o",
        "collapsed",
        "--ann",
        "-d",
        &SECONDS.to_string(),
        &jvm.pid().to_string(),
    ]);
    let collapsed = String::from_utf8(asprof.output().context("cannot run asprof")?.stdout)?;
    let ours = tracer.stop()?;

    let (mut theirs, mut samples) = (BTreeMap::<String, f64>::new(), 0.0);
    for (stack, count) in collapsed.lines().filter_map(|line| line.rsplit_once(' ')) {
        let Ok(count) = count.parse::<f64>() else { continue };
        samples += count;
        let leaf = stack.rsplit(';').next().and_then(|leaf| leaf.rsplit_once("_["));
        if let Some((name, _)) = leaf.filter(|(name, tier)| *tier != "k]" && !name.contains("$$Lambda")) {
            *theirs.entry(name.replace('/', ".")).or_default() += count;
        }
    }
    let mut top: Vec<_> = theirs.into_iter().collect();
    top.sort_by(|a, b| b.1.total_cmp(&a.1));
    let gaps =
        top.iter().take(20).map(|(name, count)| 100.0 * (self_share(&ours, name) - count / samples).abs());
    gaps.reduce(f64::max).context("async-profiler gave no samples")
}

fn self_share(report: &Report, name: &str) -> f64 {
    let time = |method: &serde_json::Value| method["self_cpu_ns"].as_f64().unwrap_or(0.0);
    report.methods(name).into_iter().map(time).sum::<f64>()
        / report.list("methods").iter().map(time).sum::<f64>()
}
