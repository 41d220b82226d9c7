//! Slow calls and latencies, against the program's own clock and the kernel's counts.

use crate::{METHOD_PROBES, assert_contains, assert_near, cases, stolen_ns, waits::number};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Report, Tomcat, Tracer};
use serde_json::Value;
use std::{collections::BTreeMap, time::Duration};

cases! {
    five_causes on ALL,
    five_causes_with_probes on ONE,
    five_causes_in_tomcat on ONE,
    only_the_slowest_are_kept on ONE,
    virtual_threads on WITH_VIRTUAL_THREADS,
    latencies on OLD_AND_NEW,
    latencies_with_probes on ONE,
}

fn calls_of<'a>(report: &'a Report, method: &str) -> Vec<&'a Value> {
    report.list("slow_calls").iter().filter(|call| report.name(&call["method"]) == method).collect()
}

/// What each slow call said of itself: its cause, and its wall, CPU, run-queue, preparing and unmeasured time.
fn truths(facts: &BTreeMap<String, String>) -> Vec<(&str, [f64; 5])> {
    let lines = facts
        .iter()
        .filter(|(name, _)| name.starts_with("slow"))
        .map(|(_, line)| line.split(' ').collect::<Vec<_>>());
    lines.map(|words| (words[0], [1, 2, 3, 4, 5].map(|index| words[index].parse().unwrap()))).collect()
}

fn assert_cause(
    report: &Report,
    call: &Value,
    (cause, [wall, cpu, queued, preparing, edges]): (&str, [f64; 5]),
) {
    let parts = ["cpu_ns", "run_queue_ns", "lock_ns", "safepoint_ns", "other_wait_ns"];
    let blocked =
        |causes: &[&str]| if causes.contains(&cause) { wall - cpu - queued - preparing } else { 0.0 };
    let truth = [cpu, queued, blocked(&["lock"]), blocked(&["collect"]), blocked(&["sleep"]) + preparing];

    for (part, truth) in parts.iter().zip(truth) {
        assert_near(
            &format!("{}\n{part} of {cause}", report.text),
            number(&call[part]),
            truth,
            0.1 * wall + edges + stolen_ns(),
        );
    }
    assert_near(cause, number(&call["wall_ns"]), wall + edges / 2.0, 0.1 * wall + edges / 2.0);
    assert_eq!(parts.iter().map(|part| number(&call[part])).sum::<f64>(), number(&call["wall_ns"]));
    let activities = call["activities"].as_array().unwrap();
    assert_eq!(activities.iter().map(|one| number(&one["ns"])).sum::<f64>(), number(&call["wall_ns"]));
    let longest = |kind: &str| {
        activities.iter().filter(|one| one["kind"] == kind).max_by_key(|one| one["ns"].as_u64()).unwrap()
    };
    match cause {
        "lock" => assert_eq!(report.name(&longest("monitor")["holder"]), "Moods.hoard"),
        "sleep" => assert_eq!(
            (report.name(&longest("other")["waiter"]), &longest("other")["system_call"]),
            ("Waits.sleep".into(), &"futex".into())
        ),
        "compute" => assert_eq!(report.name(&longest("cpu")["waiter"]), "Moods.spin"),
        _ => {}
    }
}

fn trace_moods(jdk: &Jdk, flags: &[&str], options: &[&str]) -> Result<Report> {
    let mut jvm = Jvm::start(jdk.java().args(flags).arg("Moods"))?;
    let report = jvm.trace(&[options, &["--slow", "25ms"]].concat())?;
    let (facts, calls) = (jvm.finish()?, calls_of(&report, "Moods.handle"));
    // On a busy machine, any call may lose its CPU for that long.
    let is_meant = |call: &&Value| number(&call["wall_ns"]) - number(&call["run_queue_ns"]) > 1e7;
    let calls: Vec<_> = calls.into_iter().filter(is_meant).collect();
    assert_eq!(calls.len(), 5, "{}", report.text);
    for (call, truth) in calls.iter().zip(truths(&facts)) {
        assert_cause(&report, call, truth);
        assert_eq!((&call["thread"], &call["running"]), (&report.thread("main")["tid"], &false.into()));
        assert_eq!(report.name(call["callers"].as_array().unwrap().last().unwrap()), "Moods.main");
    }
    assert_eq!(calls_of(&report, "Moods.hang")[0]["running"], true);
    assert_eq!(calls_of(&report, "Moods.fail").len(), 1);
    Ok(report)
}

fn five_causes(jdk: &Jdk) -> Result<()> {
    let report = trace_moods(jdk, &[], &["--trace", "Moods.handle,Moods.fail,Moods.hang"])?;
    assert_eq!(calls_of(&report, "Moods.fail")[0]["threw"], true);
    assert_contains(
        &report.text,
        "[waiting for synchronized Moods$Vault, held by \"hoarder\" in Moods.hoard",
    );
    Ok(())
}

fn five_causes_with_probes(jdk: &Jdk) -> Result<()> {
    trace_moods(jdk, &[METHOD_PROBES], &[]).map(drop)
}

fn five_causes_in_tomcat(jdk: &Jdk) -> Result<()> {
    let mut tomcat = Tomcat::start(jdk, &[])?;
    // With one connection, no other request suffers along with the slow one.
    let load = tomcat.load("/moody", 1, Duration::from_secs(200))?;
    tomcat.jvm.0.wait_for("slow1001")?;
    let tracer = Tracer::attach(
        tomcat.pid(),
        &["--budget", "5%", "--trace", "MoodyServlet::doGet", "--slow", "25ms"],
    )?;
    tomcat.jvm.0.catch_up();
    (0..6).try_for_each(|_| tomcat.jvm.0.wait_for("slow").map(drop))?;
    assert_eq!(load.stop()?.failed, 0);
    let (report, facts) = (tracer.stop()?, tomcat.jvm.0.facts());
    let suffered = |call: &&Value| {
        call["activities"].as_array().unwrap().iter().any(|one| {
            ["Moods.", "Waits."].iter().any(|class| report.name(&one["waiter"]).starts_with(class))
        })
    };
    let calls: Vec<_> = calls_of(&report, "MoodyServlet.doGet")
        .into_iter()
        .filter(suffered)
        .filter(|call| call["running"] == false)
        .collect();
    // The first may have begun before the run.
    assert!(calls.len() >= 5, "{}", report.text);
    calls
        .iter()
        .rev()
        .zip(truths(&facts).into_iter().rev())
        .for_each(|(call, truth)| assert_cause(&report, call, truth));
    Ok(())
}

fn virtual_threads(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Passengers"))?;
    let report = jvm.trace(&["--trace", "Passengers.handle", "--slow", "150ms"])?;
    let (calls, walls) = (calls_of(&report, "Passengers.handle"), jvm.finish()?);
    assert_eq!(calls.iter().map(|call| call["running"] == true).filter(|&is_running| is_running).count(), 1);
    assert_eq!(calls.len(), 5, "{}", report.text);
    for (call, times) in calls.iter().filter(|call| call["running"] == false).zip(walls.values()) {
        let (wall, work) = times.split_once(' ').unwrap();
        let (wall, work): (f64, f64) = (wall.parse()?, work.parse()?);
        assert_near("the wall time", number(&call["wall_ns"]), wall, 0.1 * wall);
        assert_near(
            "the time at work",
            number(&call["cpu_ns"]) + number(&call["run_queue_ns"]),
            work,
            0.1 * wall,
        );
    }
    Ok(())
}

fn only_the_slowest_are_kept(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Spread"))?;
    let report = jvm.trace(&["--trace", "Spread.step", "--slow", "15ms", "--slowest", "3"])?;
    let longest = report.list("slow_calls").iter().map(|call| number(&call["wall_ns"])).fold(0.0, f64::max);
    assert!(
        report.list("slow_calls").len() == 3 && report.number("Spread.step", "slow_calls") >= 40,
        "{}",
        report.text
    );
    assert_near("the slowest", longest, jvm.finish()?["wall100"].parse()?, 0.1 * longest);
    Ok(())
}

fn assert_latencies(jdk: &Jdk, flags: &[&str], options: &[&str]) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(flags).arg("Spread"))?;
    let (report, facts) = (jvm.trace(options)?, jvm.finish()?);
    for (clock, stolen) in [("wall", 0.0), ("cpu", stolen_ns())] {
        let times = &report.method("Spread.step")["latency"][clock];
        for (field, percent) in [("p50_ns", 50), ("p90_ns", 90), ("p99_ns", 99), ("max_ns", 100)] {
            let truth: f64 = facts[&format!("{clock}{percent}")].parse()?;
            assert_near(
                &format!("{field} of {clock}"),
                number(&times[field]),
                truth,
                0.06 * truth + stolen / (1 + 2 * (100 - percent)) as f64,
            );
        }
        assert_eq!(
            (&times["count"], &report.method("Spread.tiny")["latency"][clock]["count"]),
            (&200.into(), &10_000.into())
        );
    }
    assert_contains(&report.text, "Wall time of");
    Ok(())
}

fn latencies(jdk: &Jdk) -> Result<()> {
    assert_latencies(jdk, &["-Xverify:all"], &["--trace", "Spread", "--latency"])
}

fn latencies_with_probes(jdk: &Jdk) -> Result<()> {
    assert_latencies(jdk, &[METHOD_PROBES, "-XX:TieredStopAtLevel=1", "-XX:-Inline"], &["--latency"])
}
