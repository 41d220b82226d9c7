//! CPU and wall time against the JVM's own clocks, read in the same run.

use crate::{METHOD_PROBES, assert_near, cases, stolen_ns};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Report};

cases! {
    sampled_cpu_agrees_with_the_jvm on ALL,
    measured_cpu_agrees_with_the_jvm on WITH_PROBES,
    inlined_methods_keep_their_cpu on ALL,
}

/// `tolerance` is relative, and comes on top of the margin that the report states.
fn trace_times(jdk: &Jdk, flags: &[&str], options: &[&str], tolerance: f64) -> Result<Report> {
    let mut jvm = Jvm::start(jdk.java().args(flags).arg("Times"))?;
    let report = jvm.trace(options)?;
    let facts = jvm.finish()?;
    let fact = |name: &str| facts[name].parse::<f64>().unwrap();
    let figure = |method: &str, field| report.number(&format!("Times.{method}"), field) as f64;

    for method in ["heavy", "light"] {
        let allowed = tolerance * fact(method) + figure(method, "total_cpu_margin_ns") + stolen_ns() / 2.0;
        assert_near(method, figure(method, "total_cpu_ns"), fact(method), allowed);
    }
    assert_near("the sleep's wall time", figure("nap", "wall_ns"), fact("nap"), 0.05 * fact("nap"));
    assert_near("the sleep's CPU time", figure("nap", "total_cpu_ns"), 0.0, 0.02 * fact("nap"));
    let thread = report.thread("measured")["cpu_ns"].as_f64().unwrap();
    assert_near("the thread's CPU time", thread, fact("thread"), 0.02 * fact("thread"));
    assert!(report.number("Times$Measured.run", "total_cpu_ns") as f64 <= 1.02 * thread);
    Ok(report)
}

fn sampled_cpu_agrees_with_the_jvm(jdk: &Jdk) -> Result<()> {
    let report = trace_times(jdk, &[], &["--trace", "Times*"], 0.03)?;
    assert!(report.number("Times.heavy", "self_cpu_margin_ns") > 0);
    Ok(())
}

fn measured_cpu_agrees_with_the_jvm(jdk: &Jdk) -> Result<()> {
    let report = trace_times(jdk, &[METHOD_PROBES], &[], 0.05)?;
    // The probes of 200,000 tiny calls are nearly all of the overhead, and must not pass for their work.
    let overhead = report.json["overhead"]["cpu_ns"].as_u64().unwrap();
    assert!(report.number("Times.chatty", "total_cpu_ns") < overhead / 4, "{}", report.text);
    Ok(())
}

fn inlined_methods_keep_their_cpu(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Split"))?;
    let report = jvm.trace(&["--trace", "Split", "--exclude", "*.lambda*", "--rate", "2000"])?;
    let all = report.number("Split.batch", "total_cpu_ns") as f64;
    let probes: f64 = report.traced().filter_map(|method| method["probe_cpu_ns"].as_f64()).sum();
    assert!(probes < 0.3 * all, "{}", report.text);
    for (method, share) in [("Split.sixty", 0.6), ("Split.thirty", 0.3), ("Split.ten", 0.1)] {
        // A sample in a probe may stand for the probe, or for work that was still under way.
        let [own, probe] = ["self_cpu_ns", "probe_cpu_ns"].map(|field| report.number(method, field) as f64);
        let (least, most) = ((own - probe) / (all - probe), own / (all - probes + probe));
        assert!((least - 0.04..most + 0.04).contains(&share), "{method} has {least} to {most}, not {share}");
    }
    jvm.finish().map(drop)
}
