//! Threads, locks and safepoints, against the program's own clock and the JVM's log.

use crate::{METHOD_PROBES, assert_contains, assert_near, cases, stolen_ns};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Report, Tracer};
use serde_json::Value;
use std::{collections::BTreeMap, fs};
use tempfile::TempDir;

cases! {
    slow_holders on ALL,
    holders_with_every_source on OLD_AND_NEW,
    idle_threads_are_no_contention on OLD_AND_NEW,
    frequent_waits_add_up on ONE,
    deadlocks on ALL,
    a_thread_leak on ALL,
    many_threads on ONE,
    safepoints_agree_with_the_log on ALL,
    monitors_of_virtual_threads on WITH_VIRTUAL_THREADS,
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

fn fact(facts: &BTreeMap<String, String>, name: &str) -> f64 {
    facts[name].parse().unwrap()
}

fn play(jdk: &Jdk, java: &[&str], options: &[&str]) -> Result<(Report, BTreeMap<String, String>)> {
    let mut jvm = Jvm::start(jdk.java().args(java))?;
    Ok((jvm.trace(options)?, jvm.finish()?))
}

/// The sentences at the head of the text.
fn findings(report: &Report) -> &str {
    report.text.split("\n\n").next().unwrap()
}

fn assert_holder(jdk: &Jdk, java: &[&str], options: &[&str]) -> Result<()> {
    let (report, facts) = play(jdk, java, options)?;
    let (kind, class, name) = match java.last().unwrap().ends_with("monitor") {
        true => ("monitor", "Waits$Vault", "Monitor"),
        false => ("park", "java.util.concurrent.locks.ReentrantLock$NonfairSync", "Lock"),
    };
    let lock = &report.list("locks")[0];
    // A waiter that is already awake when a monitor is released gets no word from the holder.
    let own = || report.list("locks").iter().filter(|other| other["waiter"] == lock["waiter"]);
    let found = (
        report.name(&lock["waiter"]),
        report.name(&lock["holder"]),
        own().map(|lock| number(&lock["count"])).sum(),
    );
    assert_eq!(
        found,
        (format!("Waits.want{name}"), format!("Waits.hold{name}"), 20.0),
        "{java:?}\n{}",
        report.text
    );
    assert_eq!(
        (&lock["kind"], &lock["class"], &lock["estimated"]),
        (&kind.into(), &class.into(), &false.into())
    );
    assert_eq!(
        (&lock["holder_thread"], &lock["threads"][0]["thread"]),
        (&report.thread("main")["tid"], &report.thread("waiter")["tid"])
    );
    // The program's clock also runs while it lacks a CPU, just before or after the wait.
    let queued = number(&report.thread("waiter")["run_queue_ns"]) + stolen_ns();
    for (field, truth, sum) in [
        ("wait_ns", "waited", std::ops::Add::add as fn(f64, f64) -> f64),
        ("max_wait_ns", "longest", f64::max),
    ] {
        let (ours, truth) = (own().map(|lock| number(&lock[field])).fold(0.0, sum), fact(&facts, truth));
        assert!(ours <= 1.05 * truth && ours >= 0.95 * truth - queued, "{field} is {ours}, not {truth}");
    }
    assert_contains(findings(&report), &format!("held in Waits.hold{name}"));
    Ok(())
}

fn slow_holders(jdk: &Jdk) -> Result<()> {
    assert_holder(jdk, &["Waits", "lock"], &[])?;
    assert_holder(jdk, &["Waits", "monitor"], &[])?;
    // The holder is inlined by C2, and the waiter's method is not compiled with it.
    let flags = [
        "-Xbatch",
        "-XX:CompileCommand=quiet",
        "-XX:CompileCommand=dontinline,Waits::want",
        "-XX:CompileCommand=dontinline,Waits::hog",
    ];
    assert_holder(jdk, &[&flags[..], &["Waits", "hot monitor"]].concat(), &[])
}

fn holders_with_every_source(jdk: &Jdk) -> Result<()> {
    assert_holder(
        jdk,
        &["-XX:+UseParallelGC", "-XX:-UseCompressedOops", "Waits", "lock"],
        &["--trace", "Waits"],
    )?;
    let flags: &[_] =
        if jdk.version == 8 { &[METHOD_PROBES] } else { &["-XX:+UseZGC", "-XX:+UseCompactObjectHeaders"] };
    assert_holder(jdk, &[flags, &["Waits", "monitor"]].concat(), &[])
}

fn idle_threads_are_no_contention(jdk: &Jdk) -> Result<()> {
    let (report, _) = play(jdk, &["Waits", "idle"], &[])?;
    let waited = |list, class: &str| {
        let waits = report
            .list(list)
            .iter()
            .filter(|wait| wait["class"].as_str().is_some_and(|found| found.ends_with(class)));
        waits.map(|wait| number(&wait["wait_ns"])).sum::<f64>()
    };
    for class in ["Waits$Vault", "$ConditionObject", "CountDownLatch$Sync", "FutureTask"] {
        assert!(
            waited("locks", class) == 0.0 && waited("other_waits", class) > 4e7,
            "{class}: {}",
            report.json["other_waits"]
        );
    }
    Ok(())
}

fn frequent_waits_add_up(jdk: &Jdk) -> Result<()> {
    let (report, facts) = play(jdk, &["Waits", "busy"], &[])?;
    let fair =
        || report.list("locks").iter().filter(|lock| lock["class"].as_str().unwrap().ends_with("$FairSync"));
    let waited = fact(&facts, "waited");
    assert_near("the wait", fair().map(|lock| number(&lock["wait_ns"])).sum(), waited, 0.05 * waited);
    assert!(fair().any(|lock| lock["estimated"] == true), "{}", report.text);
    Ok(())
}

fn deadlocks(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(["Waits", "deadlock"]))?;
    let during = jvm.trace(&[])?;
    let afterwards = Tracer::attach(jvm.0.pid(), &["-d", "300ms"])?.finish()?;
    for report in [&during, &afterwards] {
        let tids = |names: [&str; 2]| names.map(|name| report.thread(name)["tid"].clone()).to_vec().into();
        assert_eq!(
            report.list("deadlocks"),
            [tids(["left first", "right first"]), tids(["lock first", "vault first"])] as [Value; 2]
        );
        assert_eq!(report.list("open_waits").len(), 5);
        assert_contains(findings(report), "Deadlock: \"left first\" waits in Waits.cross");
        assert_contains(findings(report), "for ReentrantLock, held by \"lock first\"");
        let lock = report.list("locks").iter().find(|lock| lock["class"] == "Waits$Left").unwrap();
        assert_eq!((report.name(&lock["waiter"]), number(&lock["count"])), ("Waits.cross".into(), 1.0));
    }
    assert!(during.list("open_waits").iter().all(|wait| wait["start_ns"].is_u64()));
    assert!(afterwards.list("open_waits").iter().all(|wait| wait["start_ns"].is_null()));
    let duration = number(&afterwards.json["duration_ns"]);
    assert_near(
        "the time blocked",
        number(&afterwards.thread("bystander")["lock_ns"]),
        duration,
        0.01 * duration,
    );
    jvm.finish().map(drop)
}

fn a_thread_leak(jdk: &Jdk) -> Result<()> {
    let (report, facts) = play(jdk, &["Family", "40", "50"], &[])?;
    let [main, foreman, leaked, errand] =
        ["main", "foreman", "leaked thread number 39", "a short errand, number 49"]
            .map(|name| report.thread(name));
    assert_eq!(
        (&main["older_than_run"], &main["parent"], &foreman["parent"]),
        (&true.into(), &Value::Null, &main["tid"])
    );
    assert_eq!(
        (&leaked["parent"], report.name(&leaked["started_by"])),
        (&foreman["tid"], "Family.leak".into())
    );
    assert_eq!(
        (&leaked["alive"], &leaked["daemon"], foreman["children"].as_array().unwrap().len()),
        (&true.into(), &true.into(), 40)
    );
    assert_eq!(
        (&errand["alive"], &errand["daemon"], &errand["group"]),
        (&false.into(), &false.into(), &"errands".into())
    );

    assert_near("the CPU time", number(&foreman["cpu_ns"]), fact(&facts, "cpu"), 0.01 * fact(&facts, "cpu"));
    let lived = number(&foreman["end_ns"]) - number(&foreman["start_ns"]);
    let parts: f64 = ["cpu_ns", "run_queue_ns", "blocked_ns"].iter().map(|part| number(&foreman[part])).sum();
    assert_near("the parts of its life", parts, lived, 0.02 * lived + stolen_ns());
    assert!(lived > fact(&facts, "lived") && number(&foreman["blocked_ns"]) > 0.95 * 3e8);
    assert_contains(findings(&report), "Family.leak:11 started 40, and 40 of them are still alive");
    Ok(())
}

fn many_threads(jdk: &Jdk) -> Result<()> {
    let (report, _) = play(jdk, &["Family", "10000", "20000"], &[])?;
    let starts = report.list("thread_starts").iter();
    let starts: BTreeMap<_, _> = starts
        .map(|site| (report.name(&site["started_by"]), [&site["threads"], &site["alive"]].map(number)))
        .collect();
    assert_eq!([starts["Family.leak"], starts["Family.errand"]], [[10_000.0; 2], [20_000.0, 0.0]]);
    let is_errand = |thread: &&Value| thread["name"].as_str().unwrap().starts_with("a short errand, number ");
    assert_eq!(report.list("threads").iter().filter(is_errand).count(), 20_000);
    Ok(())
}

/// The total time and the time to safepoint, of each safepoint in a log.
fn logged(log: &str) -> Vec<[f64; 2]> {
    let after = |line: &str, mark: &str| line.split_once(mark)?.1.split(' ').next()?.parse::<f64>().ok();
    let old = |line| Some([after(line, "were stopped: ")? * 1e9, after(line, "threads took: ")? * 1e9]);
    log.lines()
        .filter_map(|line| {
            old(line).or_else(|| Some([after(line, "Total: ")?, after(line, "Reaching safepoint: ")?]))
        })
        .collect()
}

fn safepoints_agree_with_the_log(jdk: &Jdk) -> Result<()> {
    let folder = TempDir::new()?;
    let log = folder.path().join("log");
    let mut java = jdk.java();
    match jdk.version {
        8 => java.arg("-XX:+PrintGCApplicationStoppedTime").arg(format!("-Xloggc:{}", log.display())),
        _ => java.arg(format!("-Xlog:safepoint:file={}", log.display())),
    };
    // No safepoint may fall between the edges of the run and those of the log.
    java.args([
        "-XX:+UnlockDiagnosticVMOptions",
        "-XX:GuaranteedSafepointInterval=0",
        "-XX:+UseSerialGC",
        "-Xbatch",
        "Pauses",
    ]);
    let mut jvm = Jvm::start(&mut java)?;
    jvm.play()?;
    let tracer = Tracer::attach(jvm.0.pid(), &[])?;
    let before = logged(&fs::read_to_string(&log)?).len();
    jvm.play()?;
    let report = tracer.stop()?;
    let (truth, seen) = (logged(&fs::read_to_string(&log)?).split_off(before), report.list("safepoints"));
    assert_eq!(seen.len(), truth.len(), "{}", report.text);
    for (index, field) in ["total_ns", "sync_ns"].into_iter().enumerate() {
        let logged: f64 = truth.iter().map(|times| times[index]).sum();
        assert_near(field, seen.iter().map(|one| number(&one[field])).sum(), logged, 0.05 * logged);
    }

    let full: Vec<_> = seen
        .iter()
        .filter(|one| one["operation"].as_str().is_some_and(|name| name.contains("Collect")))
        .collect();
    assert!(
        full.len() == 8 && full.iter().all(|one| one["requested_by"] == report.thread("main")["tid"]),
        "{seen:?}"
    );
    let worst = full.iter().max_by_key(|one| one["sync_ns"].as_u64()).unwrap();
    assert_eq!(worst["last_thread"], report.thread("grinder")["tid"]);
    assert!(
        ["page_traps", "initially_running"].iter().all(|field| number(&worst[field]) >= 1.0)
            && number(&worst["threads"]) > 4.0,
        "{worst}"
    );
    assert_eq!(
        ["spin_ns", "block_ns", "waiting_to_block"].map(|field| worst[field].is_u64()),
        [jdk.version <= 11; 3]
    );
    assert_eq!(worst["cleanup_ns"].is_u64(), jdk.version <= 21);
    assert_contains(findings(&report), "for \"grinder\", which was");
    assert!(
        ["counted", "grind"].iter().any(|method| findings(&report).contains(&format!("Pauses.{method}:"))),
        "{}",
        report.text
    );
    assert_contains(&report.text, "requested by \"main\" in Pauses.collect");
    jvm.finish().map(drop)
}

fn monitors_of_virtual_threads(jdk: &Jdk) -> Result<()> {
    let (report, _) = play(jdk, &["Pinned"], &[])?;
    let timed: f64 = report
        .list("locks")
        .iter()
        .filter(|lock| lock["class"] == "Waits$Vault")
        .map(|lock| number(&lock["count"]))
        .sum();
    assert_eq!(timed + report.lost("virtual_thread_waits") as f64, 5.0, "{}", report.text);
    assert!(report.list("open_waits").is_empty());
    Ok(())
}
