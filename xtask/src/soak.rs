//! Attaches to a loaded Tomcat again and again, and checks that nothing of the runs piles up in it.

use anyhow::{Result, ensure};
use jvmprobe_tests::{Jdk, Running, Tomcat, Tracer};
use rustix::process::Signal;
use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

#[derive(clap::Args)]
pub struct Options {
    /// How often to attach; every fifth run is ended by SIGKILL at a random moment
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(50..))]
    cycles: u32,
    /// The JDK's version, from 11
    #[arg(long, default_value_t = 17)]
    jdk: u32,
    /// Chooses the moments
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// Three in four cycles weave; the others sample.
const RUNS: [&[&str]; 4] = [
    &["--trace", "CatalogServlet*,org.apache.catalina.core.*"],
    &["--trace", "org.apache.coyote.*"],
    &["--trace", "org.apache.catalina.connector.*,java.util.ArrayList"],
    &[],
];
const RUN_TIME: &str = "200ms";
const CONNECTIONS: u32 = 4;
/// The footprint is read this often. The first reading, after all first uses, is the baseline.
const READINGS: u32 = 5;

/// Each with how much it may grow: the JVM starts and ends compiler threads, and keeps a few old methods.
const MEASURES: [(&str, u64); 4] =
    [("Threads", 2), ("Descriptors", 2), ("Mappings", 16), ("Metaspace, KiB", 1024)];

pub fn run(options: &Options) -> Result<()> {
    let mut tomcat = Tomcat::start(&Jdk::find(options.jdk)?, &["-Xms256m", "-Xmx256m"])?;
    let load = tomcat.load("/catalog", CONNECTIONS, Duration::from_secs(24 * 3600))?;
    let (mut random, mut typical) = (fastrand::Rng::with_seed(options.seed), [Duration::ZERO; RUNS.len()]);
    let mut footprints = Vec::new();
    println!(
        "| Cycle | {} | Resident, MiB |\n|--:|--:|--:|--:|--:|--:|",
        MEASURES.map(|(name, _)| name).join(" | ")
    );
    for cycle in 1..=options.cycles {
        let (kind, started) = (cycle as usize % RUNS.len(), Instant::now());
        let mut command = Tracer::command(RUNS[kind]);
        let mut tracer = Running::spawn(command.args(["-d", RUN_TIME, "--pid", &tomcat.pid().to_string()]))?;
        if cycle % 5 == 0 {
            sleep(typical[kind].mul_f64(random.f64()));
            tracer.signal(Signal::KILL)?;
            tracer.finish()?;
        } else {
            let report = Tracer(tracer).finish()?;
            ensure!(report.lost("unrestored_classes") == 0, "cycle {cycle} left classes woven");
            typical[kind] = started.elapsed();
        }
        tomcat.jvm.wait_until_restored()?;
        if cycle % (options.cycles / READINGS) == 0 {
            let (footprint, resident) = footprint(&mut tomcat)?;
            println!("| {cycle} | {} | {resident} |", footprint.map(|value| value.to_string()).join(" | "));
            footprints.push(footprint);
        }
    }
    let served = load.stop()?;
    println!("\n{} requests, {} failed.", served.requests, served.failed);
    tomcat.jvm.finish()?;
    ensure!(served.requests > 0 && served.failed == 0, "requests failed");
    for (index, (name, slack)) in MEASURES.into_iter().enumerate() {
        let (first, last) = (footprints[0][index], footprints[footprints.len() - 1][index]);
        ensure!(last <= first + slack, "{name} grew from {first} to {last}");
    }
    Ok(())
}

/// The [`MEASURES`], and the resident MiB.
fn footprint(tomcat: &mut Tomcat) -> Result<([u64; 4], u64)> {
    // Old versions of classes are freed a collection or two after their last frame has ended.
    for _ in 0..3 {
        tomcat.jvm.play()?;
    }
    let path = |name| format!("/proc/{}/{name}", tomcat.pid());
    let entries = |name| fs::read_dir(path(name)).map(|entries| entries.count() as u64);
    let mappings = fs::read_to_string(path("maps"))?.lines().count() as u64;
    let metaspace: u64 = tomcat.jvm.0.facts()["metaspace"].parse()?;
    let pages: u64 = fs::read_to_string(path("statm"))?.split(' ').nth(1).unwrap_or_default().parse()?;
    Ok(([entries("task")?, entries("fd")?, mappings, metaspace >> 10], pages >> 8))
}
