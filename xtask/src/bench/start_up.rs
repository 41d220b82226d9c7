//! What it takes to weave all of a warm H2, and what is left of it afterwards.

use super::{
    figure, median, range,
    workload::{Workload, readings, settled_time},
};
use anyhow::{Context, Result};
use jvmprobe_tests::{Tracer, setup};
use std::{fs, time::Instant};

pub fn run(rounds: u32) -> Result<()> {
    println!(
        "\n| All of H2 woven | Seconds to `Tracing` | Loader and maps, MB | Speed afterwards |\n|---|--:|--:|--:|"
    );
    for version in [17, 25] {
        let jdk = setup::jdk(version)?;
        let (mut seconds, mut megabytes, mut speeds) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..rounds {
            let mut jvm = Workload::H2.start(&jdk, &[])?;
            let before = settled_time(&mut jvm)?;
            let started = Instant::now();
            let tracer = Tracer::attach(jvm.pid(), &["--trace", "org.h2.*"])?;
            seconds.push(started.elapsed().as_secs_f64());
            readings(&mut jvm, 10)?;
            megabytes.push(memory(tracer.0.pid())? / 1e6);
            tracer.stop()?;
            speeds.push(before / settled_time(&mut jvm)?);
        }
        let [seconds, megabytes, speeds] =
            [seconds, megabytes, speeds].map(|all| format!("{} ({})", figure(median(&all)), range(&all)));
        println!("| JDK {version} | {seconds} | {megabytes} | {speeds} |");
    }
    Ok(())
}

/// The loader's peak resident size, and all that the kernel holds for its maps and programs.
/// Pages of a map that the loader has touched count twice.
pub fn memory(pid: u32) -> Result<f64> {
    let number = |text: &str, key: &str| -> Option<f64> {
        text.split_once(key)?.1.split_whitespace().next()?.parse().ok()
    };
    let resident =
        number(&fs::read_to_string(format!("/proc/{pid}/status"))?, "VmHWM:").context("no VmHWM")? * 1024.0;
    let files = fs::read_dir(format!("/proc/{pid}/fdinfo"))?
        .flatten()
        .filter_map(|file| fs::read_to_string(file.path()).ok());
    let mut objects: Vec<_> = files.filter(|info| info.contains("memlock:")).collect();
    objects.sort();
    objects.dedup();
    Ok(resident + objects.iter().filter_map(|info| number(info, "memlock:")).sum::<f64>())
}
