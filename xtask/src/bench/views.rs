//! What it takes to render a very large profile, and to record or watch H2 for a long time.

use super::{
    median,
    workload::{Workload, readings},
};
use anyhow::{Context, Result};
use jvmprobe_tests::{Browser, Running, Terminal, Tracer, jvmprobe, output_of, setup, synthetic};
use rustix::process::Signal;
use std::{
    fs,
    path::Path,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};
use tempfile::TempDir;

const FORMATS: [&str; 8] = ["txt", "json", "html", "svg", "folded", "pb.gz", "callgrind", "trace.json"];
const METHODS: i64 = 50_000;
const CONTEXTS: i64 = 1_000_000;
const SOURCES: [(&str, &str); 2] = [("sampled", ""), ("all woven", "--trace org.h2.* --budget off")];

/// Each time is that of the whole command, with the reading of the recording.
pub fn rendering(rounds: u32) -> Result<()> {
    setup::readers()?;
    setup::package("time", "/usr/bin/time")?;
    let folder = TempDir::new()?;
    let [whole, tenth] = ["whole", "tenth"].map(|name| folder.path().join(name));
    for (kind, is_counted) in [("Sampled", false), ("Counted", true)] {
        let depth = synthetic::large(&whole, METHODS, CONTEXTS, is_counted)?;
        synthetic::large(&tenth, METHODS / 10, CONTEXTS / 10, is_counted)?;
        println!(
            "\n| {kind}, mean depth {depth:.0} | Seconds | CPU seconds | Peak MB | File MB | Seconds at a tenth | Peak MB at a tenth |"
        );
        println!("|---|--:|--:|--:|--:|--:|--:|");
        for format in FORMATS {
            let [seconds, cpu, peak, size] = render(&whole, format, rounds)?;
            let [small_seconds, _, small_peak, _] = render(&tenth, format, rounds)?;
            println!(
                "| `.{format}` | {seconds:.2} | {cpu:.2} | {peak:.0} | {size:.1} | {small_seconds:.2} | {small_peak:.0} |"
            );
        }
        println!(
            "| Opening the page | {:.2} | | | | {:.2} | |",
            open(&whole, rounds)?,
            open(&tenth, rounds)?
        );
    }
    Ok(())
}

/// The medians of seconds, CPU seconds, megabytes of memory, and megabytes of the file.
fn render(recording: &Path, format: &str, rounds: u32) -> Result<[f64; 4]> {
    let (output, usage) = (recording.with_extension(format), recording.with_extension("usage"));
    let mut readings = Vec::new();
    for _ in 0..rounds {
        let _ = fs::remove_file(&output);
        let mut time = Command::new("/usr/bin/time");
        time.args(["--format=%U %S %M", "--output"]).arg(&usage).arg(jvmprobe()).arg("report").arg(recording);
        let started = Instant::now();
        output_of(time.arg("-o").arg(&output))?;
        let seconds = started.elapsed().as_secs_f64();
        let used: Vec<f64> =
            fs::read_to_string(&usage)?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
        readings.push([
            seconds,
            used[0] + used[1],
            used[2] * 1024.0 / 1e6,
            output.metadata()?.len() as f64 / 1e6,
        ]);
    }
    if format != "html" {
        fs::remove_file(output)?;
    }
    Ok(std::array::from_fn(|column| median(&readings.iter().map(|row| row[column]).collect::<Vec<_>>())))
}

/// Seconds from asking a new browser for the page until it is painted.
fn open(recording: &Path, rounds: u32) -> Result<f64> {
    let once = |_| {
        let (mut browser, started) = (Browser::start()?, Instant::now());
        browser.open(&recording.with_extension("html"))?;
        let seconds = started.elapsed().as_secs_f64();
        anyhow::ensure!(browser.value("document.body.dataset.ready")? == "true", "{:?}", browser.incidents);
        Ok(seconds)
    };
    Ok(median(&(0..rounds).map(once).collect::<Result<Vec<_>>>()?))
}

pub fn watching(minutes: u64) -> Result<()> {
    setup::readers()?;
    let mut jvm = Workload::H2.start(&setup::jdk(17)?, &[])?;
    readings(&mut jvm, 10)?;
    let (pid, third) = (jvm.pid(), Duration::from_secs(minutes * 20));
    println!(
        "\n| H2, JDK 17, {minutes} minutes | Share of a core | MB after each third | Recording | In an hour |"
    );
    println!("|---|--:|--:|--:|--:|");
    for (source, options) in SOURCES {
        let options = format!("--pid {pid} {options}");
        let start = |more: &str| {
            let mut command = Command::new(jvmprobe());
            Tracer::start(command.args(more.split_whitespace()).args(options.split_whitespace()))
                .map(|tracer| tracer.0)
        };
        let recorder = start("-o run.jvmprobe")?;
        let mut sizes = Vec::new();
        let usage = watch(recorder.pid(), third, || {
            sleep(third);
            sizes.push(recorder.folder.path().join("run.jvmprobe").metadata()?.len() as f64 / 1e6);
            Ok(())
        })?;
        // What is left of the hour goes at the rate of the last two thirds.
        let hour = sizes[2] + (sizes[2] - sizes[0]) * (3600.0 / third.as_secs_f64() - 3.0) / 2.0;
        println!("| Recording, {source} | {usage} | {:.2} MB | {hour:.1} MB |", sizes[2]);
        stop(recorder)?;

        let terminal = Terminal::open()?;
        terminal.run(&format!("top {options}"))?;
        terminal.sees(&["Self CPU"])?;
        let idle = || {
            sleep(third);
            Ok(())
        };
        println!("| `top`, {source} | {} | | |", watch(terminal.pid()?, third, idle)?);
        terminal.press(&["q"])?;
        terminal.sees(&["status=0"])?;

        let mut server = start("serve --listen 0")?;
        let url = server.wait_for("Serving")?.replace("Serving ", "");
        println!("| `serve`, {source} | {} | | |", watch(server.pid(), third, || scrape(&url, third))?);
        stop(server)?;
    }
    Ok(())
}

fn stop(mut running: Running) -> Result<()> {
    running.signal(Signal::INT)?;
    running.finish().map(drop)
}

/// Takes a profile and the metrics every ten seconds, as a fleet would.
fn scrape(url: &str, time: Duration) -> Result<()> {
    for path in ["debug/pprof/profile?seconds=10", "metrics"].repeat(time.as_secs() as usize / 10) {
        output_of(
            Command::new("curl")
                .args(["-sf", "--noproxy", "*", "-o", "/dev/null"])
                .arg(format!("{url}{path}")),
        )?;
    }
    Ok(())
}

/// Two cells: the process's share of a core, and its resident memory after each of three waits.
fn watch(pid: u32, third: Duration, mut wait: impl FnMut() -> Result<()>) -> Result<String> {
    let numbers = |file: &str| -> Result<Vec<f64>> {
        let text = fs::read_to_string(format!("/proc/{pid}/{file}"))?;
        Ok(text.split_whitespace().map(|word| word.parse().unwrap_or(0.0)).collect())
    };
    // User and system time, in hundredths of a second.
    let cpu = || Ok::<f64, anyhow::Error>(numbers("stat")?.get(13..15).context("no times")?.iter().sum());
    let (before, mut megabytes) = (cpu()?, Vec::new());
    for _ in 0..3 {
        wait()?;
        megabytes.push(format!("{:.1}", numbers("statm")?[1] * 4096.0 / 1e6));
    }
    Ok(format!("{:.1}% | {}", (cpu()? - before) / (3.0 * third.as_secs_f64()), megabytes.join(", ")))
}
