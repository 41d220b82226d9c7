//! The default run: stacks walked in the kernel, with nothing loaded into the JVM.

use crate::{assert_contains, assert_near, cases};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Report, Running, Tracer, workspace};
use std::{collections::BTreeSet, fs, process::Command};
use tempfile::TempDir;

cases! {
    every_kind_of_frame on ALL,
    every_collector on ALL,
    a_stripped_and_deleted_libjvm on ONE,
    a_real_program on ALL,
    inlined_loops_on_a_stock_jvm on ALL,
    inlined_instructions_in_a_started_jvm on ALL,
    periodic_work on ONE,
    sampled_edges_are_real on OLD_AND_NEW,
    an_intrinsic_that_moves_the_stack on OLD_AND_NEW,
    virtual_threads on WITH_VIRTUAL_THREADS,
}

const FAST: [&str; 2] = ["--rate", "1000"];
const FRAMES_FLAGS: [&str; 4] =
    ["-Xbatch", "-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,Frames::below", "Frames"];

fn callers(report: &Report, callee: &str) -> BTreeSet<String> {
    report.edges_to(callee).map(|edge| report.name(&edge["caller"])).collect()
}

fn cpu(report: &Report, method: &str) -> f64 {
    report.number(method, "total_cpu_ns") as f64
}

/// Each spell of `Frames` takes 0.4 s of CPU by the JVM's clock, and at most one round of its loop more.
fn assert_frames(report: &Report) {
    let spin: Vec<_> = report
        .edges_to("Frames.spin")
        .map(|edge| (report.name(&edge["caller"]), edge["cpu_ns"].as_f64().unwrap()))
        .collect();
    let names: Vec<_> = spin.iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["Frames.below", "Frames.cut", "Frames.whole", "Frames$Initialized.<clinit>"]);
    spin.iter().for_each(|(name, ns)| assert_near(name, *ns, 4.1e8, 1e8));

    assert_eq!(callers(report, "Frames.whole"), ["Frames.all", "Frames.whole"].map(String::from).into());
    assert!(
        callers(report, "Frames.cut").contains(".[stack cut: too deep]") && report.lost("cut_stacks") > 200
    );
    assert_eq!(callers(report, "Frames$Initialized.<clinit>"), ["Frames.initialize".into()].into());
    assert!(cpu(report, "Frames.deoptimized") >= cpu(report, "Frames.below"));
    assert!(cpu(report, "Frames.all") > 5.0 * 3.5e8, "{}", report.text);
}

fn every_kind_of_frame(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(FRAMES_FLAGS))?;
    let libraries =
        |pid: u32| fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("/.jvmprobe-");
    let report = jvm.trace(&FAST)?;
    assert!(!libraries(jvm.0.pid()) && !fs::exists(format!("/tmp/.java_pid{}", jvm.0.pid()))?);
    assert_eq!(report.json["source"], "sample");
    assert_frames(&report);

    let time_in = |is_wanted: &dyn Fn(&str, &str) -> bool| {
        let methods = report.list("methods").iter();
        let wanted = methods
            .filter(|method| is_wanted(method["class"].as_str().unwrap(), method["name"].as_str().unwrap()));
        wanted.map(|method| method["total_cpu_ns"].as_f64().unwrap()).fold(0.0, f64::max)
    };
    assert!(time_in(&|library, _| library.starts_with("libz")) > 5e7, "{}", report.text);
    assert!(
        time_in(&|library, name| library == "kernel" && name == "do_syscall_64") > 2e7,
        "{}",
        report.text
    );
    assert!(
        time_in(&|library, name| library == "libjvm.so"
            && (name.ends_with("::run") || name == "GangWorker::loop"))
            > 2e7,
        "{}",
        report.text
    );

    let thread = report.thread("a thread with a long name, in Ελληνικά");
    assert_eq!(
        (&thread["group"], &thread["daemon"], &thread["alive"]),
        (&"frames".into(), &true.into(), &false.into())
    );
    assert_eq!(report.thread("Reference Handler")["group"], "system");

    let line_of = |text| {
        include_str!("../java/8/Frames.java").lines().position(|line| line.contains(text)).unwrap() + 1
    };
    let call = report.edges_to("Frames.write").next().unwrap();
    assert_eq!((&call["lines"][0], call["calls"].as_u64()), (&line_of("   write();").into(), None));
    let spin = report.method("Frames.spin");
    let hottest =
        spin["lines"].as_array().unwrap().iter().max_by_key(|line| line["self_cpu_ns"].as_u64()).unwrap();
    assert_eq!(
        (&hottest["line"], &spin["source_file"]),
        (&line_of("sink * 31").into(), &"Frames.java".into())
    );
    assert!(spin["calls"].is_null() && spin["wall_ns"].is_null());
    assert_contains(&report.text, &format!("sudo jvmprobe --pid {} -d 10s", jvm.0.pid()));
    assert_contains(&report.text, "--trace 'Frames.spin'");
    jvm.finish().map(drop)
}

fn every_collector(jdk: &Jdk) -> Result<()> {
    // With the defaults that other tests use, these cover each collector and each layout of objects.
    let variants: &[&str] = match jdk.version {
        8 => &["-XX:+UseConcMarkSweepGC -XX:-UseCompressedOops"],
        11 => &["-XX:+UseSerialGC -XX:-CompactStrings -XX:-TieredCompilation"],
        17 => &["-XX:+UseZGC", "-XX:+UseParallelGC -XX:-UseCompressedClassPointers"],
        21 => &["-XX:+UseShenandoahGC"],
        _ => &["-XX:+UseZGC", "-XX:+UseCompactObjectHeaders -XX:+PreserveFramePointer"],
    };
    for flags in variants {
        let mut jvm = Jvm::start(jdk.java().args(flags.split(' ')).args(FRAMES_FLAGS))?;
        let report = jvm.trace(&FAST)?;
        assert_frames(&report);
        assert_eq!(report.thread("a thread with a long name, in Ελληνικά")["daemon"], true, "{flags}");
        jvm.finish()?;
    }
    Ok(())
}

fn a_stripped_and_deleted_libjvm(jdk: &Jdk) -> Result<()> {
    let folder = TempDir::new()?;
    let library = folder.path().join("libjvm.so");
    let mut strip = Command::new("strip");
    jvmprobe_tests::setup::run(strip.args(["-R", ".note.stapsdt", "-o"]).arg(&library).arg(jdk.libjvm()))?;
    let (java, mut unshare) = (jdk.java(), Command::new("unshare"));
    unshare
        .args(["--mount", "sh", "-c", r#"mount --bind "$1" "$2" && shift 2 && exec "$@""#, "sh"])
        .args([&library, &jdk.libjvm()]);
    let mut jvm = Jvm::start(unshare.arg(java.get_program()).args(java.get_args()).args(FRAMES_FLAGS))?;
    fs::remove_file(library)?;
    let report = jvm.trace(&FAST)?;
    assert_frames(&report);
    // The file that is now at the same path would give this name.
    assert!(report.methods("libjvm.so.Thread::call_run").is_empty());
    assert!(cpu(&report, "libjvm.so.[unknown]") > 2e7, "{}", report.text);
    jvm.finish().map(drop)
}

/// javac, while the JIT is still busy with it.
fn a_real_program(jdk: &Jdk) -> Result<()> {
    let mut jvm = Running::spawn(jdk.java().arg("Compile").arg(workspace().join("tests/java/8")).arg("600"))?;
    jvm.next_line()?;
    let report = Tracer::attach(jvm.pid(), &["--rate", "3000", "-d", "4s"])?.finish()?;
    assert!(report.whole_share() > 0.99, "{}", report.text);
    let main = report.thread("main")["cpu_ns"].as_f64().unwrap();
    assert_near("the time under main", cpu(&report, "Compile.main"), main, 0.02 * main);
    let threads: f64 = report.list("threads").iter().map(|thread| thread["cpu_ns"].as_f64().unwrap()).sum();
    let methods: f64 =
        report.list("methods").iter().map(|method| method["self_cpu_ns"].as_f64().unwrap()).sum();
    assert_near("the time of all methods", methods, threads, 0.01 * threads);
    Ok(())
}

fn assert_split(report: &Report, class: &str) {
    for (method, share) in [("sixty", 0.6), ("thirty", 0.3), ("ten", 0.1)] {
        assert_near(
            method,
            cpu(report, &format!("{class}.{method}")) / cpu(report, &format!("{class}.batch")),
            share,
            0.04,
        );
    }
}

fn inlined_loops_on_a_stock_jvm(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Shares"))?;
    let report = jvm.trace(&FAST)?;
    assert_split(&report, "Shares");
    assert_eq!(report.json["sampling"]["approximate"], true);
    jvm.finish().map(drop)
}

fn inlined_instructions_in_a_started_jvm(jdk: &Jdk) -> Result<()> {
    let mut tracer = Tracer::launch(&FAST, jdk.java().arg("Split"))?;
    tracer.0.send_line()?;
    let report = tracer.finish()?;
    assert_split(&report, "Split");
    assert_eq!((&report.json["sampling"]["approximate"], report.lost("freed_code")), (&false.into(), 0));
    Ok(())
}

fn periodic_work(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(["Shares", "periodic"]))?;
    let report = jvm.trace(&FAST)?;
    let (early, late) = (cpu(&report, "Shares.early"), cpu(&report, "Shares.late"));
    assert_near("the share of the first half", early / (early + late), 0.5, 0.1);
    jvm.finish().map(drop)
}

/// A walk that skips or invents a frame gives an edge that was never called.
fn sampled_edges_are_real(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args([
        "-XX:CompileCommand=quiet",
        "-XX:CompileCommand=dontinline,Counts::*",
        "-Xss4m",
        "Counts",
        "200000000",
    ]))?;
    let sampled = jvm.trace(&["--rate", "5000"])?;
    let counted = jvm.trace(&["--trace", "Counts"])?;
    let edges = |report: &Report| {
        let edges = report.list("edges").iter().map(|edge| {
            (["caller", "callee"].map(|end| report.name(&edge[end])), edge["cpu_ns"].as_f64().unwrap())
        });
        edges.filter(|(ends, _)| ends.iter().all(|name| name.starts_with("Counts."))).collect::<Vec<_>>()
    };
    let real: Vec<_> = edges(&counted).into_iter().map(|(ends, _)| ends).collect();
    let invented: Vec<_> = edges(&sampled).into_iter().filter(|(ends, _)| !real.contains(ends)).collect();
    assert!(
        invented.iter().map(|(_, ns)| ns).sum::<f64>() < 0.002 * cpu(&sampled, "Counts.work"),
        "{invented:?}"
    );
    assert!(sampled.whole_share() > 0.99, "{}", sampled.text);
    jvm.finish().map(drop)
}

fn an_intrinsic_that_moves_the_stack(jdk: &Jdk) -> Result<()> {
    let flags = ["-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,Comparisons::*"];
    let mut jvm = Jvm::start(jdk.java().args(flags).arg("Comparisons"))?;
    let report = jvm.trace(&FAST)?;
    let from_batch = report
        .edges_to("Comparisons.compare")
        .filter(|edge| report.name(&edge["caller"]) == "Comparisons.batch");
    let from_batch: f64 = from_batch.filter_map(|edge| edge["cpu_ns"].as_f64()).sum();
    assert!(from_batch > 0.99 * cpu(&report, "Comparisons.compare") && from_batch > 3e8, "{}", report.text);
    jvm.finish().map(drop)
}

fn virtual_threads(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Virtual"))?;
    let report = jvm.trace(&["--rate", "5000"])?;
    assert!(report.whole_share() > 0.9, "{}", report.text);
    assert!(
        callers(&report, "Virtual.pause")
            .iter()
            .all(|caller| caller == "Virtual.task" || caller.contains("virtual thread"))
    );
    jvm.finish().map(drop)
}
