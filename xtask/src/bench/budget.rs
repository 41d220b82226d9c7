//! What is left of H2's speed under the default budget, and whether the report states the cost truly.

use super::{
    median,
    workload::{Workload, readings, settled_time},
};
use anyhow::Result;
use jvmprobe_tests::{Tracer, setup};

const SECONDS: usize = 40;

pub fn run() -> Result<()> {
    let jdk = setup::jdk(25)?;
    println!(
        "\n| H2, JDK 25 | Settled speed | Methods counted exactly | Dropped | Stated cost | Lost over the run |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for (pattern, budget) in [("org.h2.*", "5%"), ("*", "5%"), ("org.h2.*", "off")] {
        let mut jvm = Workload::H2.start(&jdk, &[])?;
        let before = settled_time(&mut jvm)?;
        let tracer = Tracer::attach(jvm.pid(), &["--trace", pattern, "--budget", budget])?;
        jvm.catch_up();
        let times = readings(&mut jvm, SECONDS)?;
        let report = tracer.stop()?;
        // The JIT's second attempt may be better or worse than its first, so both count.
        let untraced = (before + settled_time(&mut jvm)?) / 2.0;
        let settled = 100.0 * untraced / median(&times[SECONDS - 10..]);
        let lost = 100.0 - 100.0 * times.iter().map(|time| untraced / time).sum::<f64>() / SECONDS as f64;
        let exact = report.traced().filter(|method| method["partial"] == false).count();
        let (dropped, stated) = (
            report.list("dropped").len(),
            100.0 * report.json["overhead"]["fraction"].as_f64().unwrap_or(0.0),
        );
        println!(
            "| `--trace '{pattern}' --budget {budget}` | {settled:.0}% | {exact} | {dropped} | {stated:.1}% | {lost:.1}% |"
        );
    }
    Ok(())
}
