//! The contract of the command line and of the reports.

use crate::{assert_contains, cases};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Report, Running, Tracer, jvmprobe};
use rustix::process::Signal;
use std::{
    fs,
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::Command,
};
use tempfile::TempDir;

cases! {
    mistakes_get_one_message on ONE,
    a_misspelt_pattern_gets_near_names on OLD_AND_NEW,
    the_reports_have_every_part on ONE,
    a_started_jvm_keeps_its_status_and_signals on OLD_AND_NEW,
    a_started_jvm_outlives_the_duration on ONE,
    a_started_jvm_belongs_to_the_sudo_user on ONE,
    the_end_of_the_jvm_gives_the_report on OLD_AND_NEW,
}

const NOBODY: u32 = 65_534;
const COUNTS: [&str; 3] = ["-Xss4m", "Counts", "4000"];

fn outcome(command: &mut Command) -> Result<(Option<i32>, String)> {
    let mut running = Running::spawn(command)?;
    Ok((running.finish()?.code(), running.text()))
}

fn mistakes_get_one_message(jdk: &Jdk) -> Result<()> {
    let jvm = Jvm::start(jdk.java().args(COUNTS))?;
    let pid = &jvm.0.pid().to_string();
    let tasks = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    let thread = &tasks.map(|task| task.file_name().into_string().unwrap()).find(|tid| tid != pid).unwrap();
    for (arguments, status, message) in [
        (&["--pid", "4194305"][..], 1, "there is no process 4194305"),
        (&["--pid", thread], 1, &format!("use --pid {pid}")),
        (
            &["--pid", pid, "-t", "Counts", "-o", "/missing/report.json"],
            1,
            "cannot write to /missing/report.json",
        ),
        (&["-t", "Counts", "--", "/missing/java"], 1, "cannot start"),
        (&["--", "ls"], 1, "is not `java`"),
        (&["--pid", pid, "-o", "report.pdf"], 2, "the extension chooses the format"),
        (&["--pid", pid, "-d", "soon"], 2, "such as 500ms"),
        (&["--pid", pid, "-t", r"com\.acme\..*"], 2, "not a regular expression"),
        (&["--pid", pid, "--", "java"], 2, "cannot be used with"),
        (&["-t", "Counts"], 2, "required"),
    ] {
        let (code, text) = outcome(Command::new(jvmprobe()).args(arguments))?;
        assert_eq!(code, Some(status), "{arguments:?}: {text}");
        assert_contains(&text, message);
    }

    // A descriptor reaches the binary even if its folder is root's own.
    let binary = fs::File::open(jvmprobe())?;
    let mut unprivileged =
        Command::new(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&binary)));
    let (code, text) = outcome(unprivileged.uid(NOBODY).args(["--pid", pid]))?;
    assert_eq!((code, text.lines().count()), (Some(1), 1));
    assert_contains(&text, "sudo");
    jvm.finish().map(drop)
}

fn a_misspelt_pattern_gets_near_names(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(COUNTS))?;
    let report = jvm.trace(&["-t", "Cuonts.*", "-t", "Counts::fibonaci", "-t", "Counts$Worker"])?;
    assert_contains(&report.output, "'Cuonts.*' matched nothing so far");
    assert_contains(&report.output, "Did you mean 'Counts.*'");
    assert_contains(&report.text, "Did you mean 'Counts.fibonacci'");
    // The class that loaded later was traced all the same.
    assert_eq!(report.number("Counts$Worker.run", "calls"), 3);
    assert!(!report.text.contains("'Counts$Worker' matched nothing"));

    let idle = Tracer::attach(jvm.0.pid(), &["-t", "Counts.leaf", "-d", "100ms"])?.finish()?;
    assert_contains(&idle.output, "Tracing 2 methods");
    assert_contains(&idle.text, "2 methods matched, but none was called");
    jvm.finish().map(drop)
}

fn the_reports_have_every_part(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(["-Xss4m", "Counts", "40000000"]))?;
    let report = jvm.trace(&["-t", "Counts*", "--focus", "Counts#pair"])?;
    for (object, fields) in [
        (
            &report.json,
            "schema source duration_ns jvm methods edges threads locks safepoints allocations object_calls slow_calls overhead lost",
        ),
        (&report.json["jvm"], "pid version"),
        (&report.json["overhead"], "cpu_ns fraction"),
        (
            &report.json["methods"][0],
            "id class name descriptor calls throws self_cpu_ns total_cpu_ns wall_ns partial",
        ),
        (&report.json["edges"][0], "caller callee calls cpu_ns exact"),
        (&report.json["threads"][0], "tid name group daemon alive parent started_by cpu_ns"),
    ] {
        fields.split(' ').for_each(|field| assert!(object.get(field).is_some(), "no {field}"));
    }
    assert_eq!(report.json["jvm"]["pid"], jvm.0.pid());
    assert!(report.json["jvm"]["version"].as_str().unwrap().starts_with("17."));

    assert!(report.text.starts_with("Most CPU went to Counts."), "{}", report.text);
    assert!(report.text.lines().all(|line| line.chars().count() <= 100), "{}", report.text);
    for part in ["10,000,000 from Counts.loop", "20,000,000 calls Counts.leaf(int)", "Threads by CPU"] {
        assert_contains(&report.text, part);
    }
    assert_contains(&jvm.trace(&["-t", "Counts.deep"])?.text, "Counts.deep (recursive)");
    jvm.finish().map(drop)
}

fn a_started_jvm_keeps_its_status_and_signals(jdk: &Jdk) -> Result<()> {
    let mut missing = Tracer::launch(&["-t", "Counts"], jdk.java().arg("Missing"))?;
    assert_eq!(missing.0.finish()?.code(), Some(1));
    assert_contains(&Report::read(&missing.0)?.text, "'Counts' matched nothing");

    let mut tracer = Tracer::launch(&["-t", "Counts"], jdk.java().args(COUNTS))?;
    tracer.0.send_line()?;
    tracer.0.wait_for("done")?;
    tracer.0.signal(Signal::TERM)?;
    while tracer.0.next_line()?.is_some() {}
    assert_eq!(tracer.0.finish()?.code(), Some(128 + 15));
    assert_eq!(Report::read(&tracer.0)?.number("Counts.work", "calls"), 1);
    Ok(())
}

fn a_started_jvm_outlives_the_duration(jdk: &Jdk) -> Result<()> {
    let java = jdk.java();
    let mut command = Command::new(jvmprobe());
    command
        .env_remove("SUDO_UID")
        .args(["-t", "Calls", "-d", "1s", "--"])
        .arg(java.get_program())
        .args(java.get_args());
    let (code, text) = outcome(command.args(["Calls", "3"]))?;
    assert_eq!(code, Some(0));
    let lines: Vec<_> = text.lines().collect();
    assert!(
        lines[0].starts_with("Tracing") && lines[1..4].iter().all(|line| line.parse::<f64>().is_ok()),
        "{text}"
    );
    assert!(lines[4].starts_with("Most CPU"), "{text}");
    Ok(())
}

fn a_started_jvm_belongs_to_the_sudo_user(jdk: &Jdk) -> Result<()> {
    let classes = TempDir::new()?;
    Jdk::copy_classes(classes.path())?;
    let mut command = Tracer::command(&["-t", "Counts", "--"]);
    command.env("SUDO_UID", NOBODY.to_string()).env("SUDO_GID", NOBODY.to_string());
    let mut tracer =
        Tracer::start(command.arg(jdk.tool("java")).arg("-cp").arg(classes.path()).args(COUNTS))?;
    let pid = fs::read_to_string(format!("/proc/{0}/task/{0}/children", tracer.0.pid()))?;
    let status = fs::read_to_string(format!("/proc/{}/status", pid.trim()))?;
    assert_contains(&status, "Uid: 65534 65534 65534 65534 Gid: 65534 65534 65534 65534");
    assert_contains(&status, "Groups: 65534 NS");
    assert_eq!(fs::metadata(tracer.0.folder.path().join("report.json"))?.uid(), NOBODY);
    tracer.0.send_line()?;
    assert_eq!(tracer.finish()?.number("Counts.work", "calls"), 1);
    Ok(())
}

fn the_end_of_the_jvm_gives_the_report(jdk: &Jdk) -> Result<()> {
    for signal in [Signal::TERM, Signal::KILL] {
        let mut jvm = Jvm::start(jdk.java().args(COUNTS))?;
        let tracer = Tracer::attach(jvm.0.pid(), &["-t", "Counts"])?;
        jvm.play()?;
        jvm.0.signal(signal)?;
        let report = tracer.finish()?;
        assert_eq!(report.number("Counts.pair", "calls"), 1000);
        assert_eq!(report.method("Counts.pair")["partial"], false);
    }
    Ok(())
}
