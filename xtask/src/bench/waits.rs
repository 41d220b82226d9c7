//! The default run where threads switch all the time: Tomcat under load, and a crowded lock.

use super::{
    figure, median, range,
    sampling::{cost, tick_ns},
    start_up::memory,
    workload::readings,
};
use anyhow::Result;
use jvmprobe_tests::{Jvm, Running, Tomcat, Tracer, setup};
use std::time::Duration;

const CONNECTIONS: u32 = 16;

/// The throughput that is lost, in percent, from turns with and without jvmprobe on the same JVM.
fn loss(pid: u32, turns: u32, mut throughput: impl FnMut() -> Result<f64>) -> Result<String> {
    let mut turn = |_| {
        let without = throughput()?;
        let _tracer = Tracer::attach(pid, &[])?;
        // The loader first reads its symbol tables.
        throughput()?;
        Ok(100.0 * (1.0 - throughput()? / without))
    };
    let losses = (0..turns).map(&mut turn).collect::<Result<Vec<_>>>()?;
    Ok(format!("{}% ({})", figure(median(&losses)), range(&losses)))
}

pub fn run(rounds: u32) -> Result<()> {
    let jdk = setup::jdk(17)?;
    let tick_ns = tick_ns(&Jvm::start(jdk.java().arg("Times"))?.0)?;
    println!("\n| JDK 17 | Cost: timer + eBPF + loader | Throughput lost |\n|---|--:|--:|");
    let tomcat = Tomcat::start(&jdk, &[])?;
    let serve = |seconds| tomcat.load("/catalog", CONNECTIONS, Duration::from_secs(seconds))?.finish();
    serve(30)?;
    let (tracer, load) =
        (Tracer::attach(tomcat.pid(), &[])?, tomcat.load("/catalog", CONNECTIONS, Duration::from_secs(20))?);
    let spent = cost(tomcat.pid(), tracer.0.pid(), tick_ns, || load.finish().map(drop))?;
    drop(tracer);
    let lost = loss(tomcat.pid(), 3 * rounds, || Ok(serve(1)?.per_second))?;
    println!("| Tomcat, {:.0} requests a second | {spent} | {lost} |", serve(2)?.per_second);
    drop(tomcat);

    for (scene, name) in [("crowd monitor", "`synchronized`"), ("crowd lock", "`ReentrantLock`")] {
        let mut jvm = Running::spawn(jdk.java().args(["Waits", scene, "3600"]))?;
        let (pid, tracer) = (jvm.pid(), Tracer::attach(jvm.pid(), &[])?);
        let mut throughput = || {
            jvm.catch_up();
            Ok(1.0 / readings(&mut jvm, 1)?[0])
        };
        let spent = cost(pid, tracer.0.pid(), tick_ns, || (0..5).try_for_each(|_| throughput().map(drop)))?;
        drop(tracer);
        println!("| Four threads on one {name} | {spent} | {} |", loss(pid, 3 * rounds, throughput)?);
    }

    let mut jvm = Jvm::start(jdk.java().args(["Family", "10000", "100000"]))?;
    let tracer = Tracer::attach(jvm.0.pid(), &[])?;
    jvm.play()?;
    let megabytes = memory(tracer.0.pid())? / 1e6;
    println!(
        "\n{} threads, 10,000 of them alive, take {megabytes:.0} MB.",
        tracer.stop()?.list("threads").len()
    );
    Ok(())
}
