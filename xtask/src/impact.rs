//! What `--trace` does to a JVM beside counting. Each part prints a Markdown table.

use crate::bench::{
    median,
    workload::{Workload, readings, settled_time},
};
use anyhow::{Context, Result, ensure};
use jvmprobe_tests::{Jdk, Report, Running, Tomcat, Tracer, jvmprobe, setup};
use std::{cmp::Reverse, fs, process::Command, time::Duration};
use tempfile::TempDir;

#[derive(clap::Args)]
pub struct Options {
    /// Use only these JDK versions
    #[arg(long, value_delimiter = ',', default_values_t = Jdk::VERSIONS)]
    jdk: Vec<u32>,
    /// Run only these parts
    #[arg(value_enum, default_values = ["pause", "dip", "virtual"])]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// The longest safepoint while 100 classes of a loaded Tomcat are woven and restored
    Pause,
    /// Throughput after the first retransformation
    Dip,
    /// The lasting cost for virtual threads
    Virtual,
}

const CLASSES: usize = 100;
const PAUSE_RUNS: usize = 5;
const DIP_SECONDS: usize = 30;
/// A method that every JVM has loaded, and that the workloads never call.
const IDLE_METHOD: &str = "java.lang.Runtime.halt";

pub fn run(options: &Options) -> Result<()> {
    for part in &options.parts {
        let (titles, oldest, row): (_, _, fn(&Jdk) -> Result<String>) = match part {
            Part::Pause => ("Classes | First run, ms | Later runs, ms", 11, pause),
            Part::Dip => ("Program | Worst second | Back at 80% after | Worst second with the agent", 8, dip),
            Part::Virtual => ("CPU ns for a switch before | After", 21, virtual_threads),
        };
        println!("\n| JDK | {titles} |\n|--:|{}", "--:|".repeat(titles.split('|').count()));
        for &version in options.jdk.iter().filter(|&&version| version >= oldest) {
            println!("| {version} | {} |", row(&Jdk::find(version)?)?);
        }
    }
    Ok(())
}

fn trace(pid: u32, pattern: &str, time: &str) -> Result<Report> {
    Tracer::attach(pid, &["--trace", pattern, "--budget", "off", "-d", time])?.finish()
}

fn busiest_classes(jdk: &Jdk) -> Result<Vec<String>> {
    let tomcat = Tomcat::start(jdk, &[])?;
    let tracer = Tracer::attach(tomcat.pid(), &["--trace", "org.apache.*", "--budget", "off"])?;
    tomcat.load("/catalog", 4, Duration::from_secs(3))?.finish()?;
    let report = tracer.stop()?;
    let mut methods: Vec<_> = report.traced().collect();
    methods.sort_by_key(|method| Reverse(method["calls"].as_u64()));
    let mut classes = Vec::new();
    for class in methods.iter().filter_map(|method| method["class"].as_str()).map(String::from) {
        if classes.len() < CLASSES && !classes.contains(&class) {
            classes.push(class);
        }
    }
    Ok(classes)
}

fn pause(jdk: &Jdk) -> Result<String> {
    let (classes, folder) = (busiest_classes(jdk)?, TempDir::new()?);
    let log = folder.path().join("safepoints");
    let tomcat = Tomcat::start(jdk, &[&format!("-Xlog:safepoint:file={}", log.display())])?;
    tomcat.load("/catalog", 4, Duration::from_secs(15))?.finish()?;
    let load = tomcat.load("/catalog", 4, Duration::from_secs(3600))?;
    let mut longest = Vec::new();
    for _ in 0..PAUSE_RUNS {
        let before = fs::read(&log)?.len();
        trace(tomcat.pid(), &classes.join(","), "2s")?;
        longest.push(
            longest_pause_ms(&fs::read_to_string(&log)?[before..]).context("the JVM logged no safepoint")?,
        );
    }
    ensure!(load.stop()?.failed == 0, "requests failed");
    Ok(format!(
        "{} | {:.1} | {:.1}",
        classes.len(),
        longest[0],
        longest[1..].iter().copied().fold(0.0, f64::max)
    ))
}

/// Counts from the request until all threads run again. Garbage collections are not ours.
fn longest_pause_ms(log: &str) -> Option<f64> {
    let after = |line: &str, mark: &str| Some(line.split_once(mark)?.1.split([' ', '"']).next()?.to_owned());
    let number = |line: &str, mark: &str| after(line, mark)?.parse::<f64>().ok();
    let mut operation = String::new();
    let pauses = log.lines().filter_map(|line| {
        // JDK 11 gives the name and the time in separate lines.
        if let Some(name) = after(line, "Safepoint \"").or_else(|| after(line, "safepoint region: ")) {
            operation = name;
        }
        let ms = number(line, "Total: ")
            .map(|ns| ns / 1e6)
            .or_else(|| Some(number(line, "were stopped: ")? * 1e3));
        ms.filter(|_| {
            !operation.contains("Collect") && !operation.starts_with("G1") && operation != "CGC_Operation"
        })
    });
    pauses.reduce(f64::max)
}

fn dip(jdk: &Jdk) -> Result<String> {
    // Debian's H2 needs JDK 11.
    let workload = if jdk.version == 8 { Workload::Javac } else { Workload::H2 };
    let speeds = |flags: &[String], seconds| {
        let mut jvm = workload.start(jdk, flags)?;
        let settled = settled_time(&mut jvm)?;
        let _tracer = Tracer::attach(jvm.pid(), &["--trace", IDLE_METHOD])?;
        anyhow::Ok(readings(&mut jvm, seconds)?.iter().map(|time| 100.0 * settled / time).collect::<Vec<_>>())
    };
    let worst = |speeds: &[f64]| speeds.iter().copied().fold(f64::MAX, f64::min);
    let folder = TempDir::new()?;
    let agent = folder.path().join("agent.so");
    setup::run(Command::new(jvmprobe()).arg("agent").arg(&agent).stdout(std::process::Stdio::null()))?;

    let (stock, prepared) =
        (speeds(&[], DIP_SECONDS)?, speeds(&[format!("-agentpath:{}", agent.display())], 5)?);
    eprintln!("JDK {}, percent by second: {stock:.0?}; with the agent: {prepared:.0?}", jdk.version);
    let recovered = stock.windows(3).position(|speeds| worst(speeds) >= 80.0);
    let recovered = recovered.map_or(format!("over {DIP_SECONDS} s"), |seconds| format!("{seconds} s"));
    Ok(format!("{workload} | {:.0}% | {recovered} | {:.0}%", worst(&stock[..5]), worst(&prepared)))
}

fn virtual_threads(jdk: &Jdk) -> Result<String> {
    let mut jvm =
        Running::spawn(jdk.java().args(["-Djdk.virtualThreadScheduler.parallelism=1", "Switches"]))?;
    let settled = |jvm: &mut Running| {
        jvm.catch_up();
        readings(jvm, 10).map(|times| median(&times[5..]))
    };
    let before = settled(&mut jvm)?;
    trace(jvm.pid(), IDLE_METHOD, "100ms")?;
    Ok(format!("{before:.0} | {:.0}", settled(&mut jvm)?))
}
