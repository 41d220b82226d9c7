//! Recording, `report` and its filters, and `diff`.

use super::{COUNTS, FORMATS, Recording, every_format, rows};
use crate::{METHOD_PROBES, assert_contains, cases};
use anyhow::{Context, Result, ensure};
use jvmprobe_tests::{Jdk, Jvm, Running, Tracer, eventually, jvmprobe, output_of, synthetic};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::{fs, os::unix::fs::MetadataExt, process::Command};

cases! {
    the_result_equals_the_live_report on ONE,
    a_killed_run_opens_and_belongs_to_the_sudo_user on ONE,
    a_full_disk_keeps_the_whole_chunks_and_the_report on ONE,
    filters_keep_their_share on ONE,
    bad_files_get_one_message_and_nothing_is_overwritten on ONE,
    diff_compares_by_the_second on ONE,
}

/// Of all methods with this name.
fn total(report: &Value, name: &str, field: &str) -> u64 {
    rows(&report["methods"])
        .filter(|method| method["name"] == name)
        .filter_map(|method| method[field].as_u64())
        .sum()
}

fn the_result_equals_the_live_report(jdk: &Jdk) -> Result<()> {
    for (source, flags, options) in [
        ("sample", &[][..], &[][..]),
        ("usdt", &[METHOD_PROBES], &[]),
        ("weave", &[], &["-t", "Awkward*", "--slow", "50ms"]),
    ] {
        let mut jvm = Jvm::start(jdk.java().args(flags).arg("Awkward"))?;
        let mut command = Tracer::command(options);
        command.args(["--pid", &jvm.0.pid().to_string(), "-d", "2500ms", "-o", "run.jvmprobe"]);
        let mut tracer = Tracer::start(command.args(every_format("live")))?.0;
        jvm.play()?;
        ensure!(tracer.finish()?.success(), "{}", tracer.text());

        let recording = Recording::copy(&tracer.folder.path().join("run.jvmprobe"))?;
        for name in FORMATS.map(|format| format!("live.{format}")) {
            let live = fs::read(tracer.folder.path().join(&name))?;
            assert!(!live.is_empty() && live == fs::read(recording.render(&name, &[])?)?, "{source}: {name}");
            assert!(name.ends_with(".gz") || !live.contains(&0x1b), "{source}: {name} holds an escape");
        }
        let report = recording.json(&[])?;
        assert_eq!(report["source"], source);
        assert!(total(&report, "step", "total_cpu_ns") > 0, "{source}");
        assert!(rows(&report["threads"]).any(|thread| thread["name"] == synthetic::AWKWARD), "{source}");
    }
    Ok(())
}

fn a_killed_run_opens_and_belongs_to_the_sudo_user(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(COUNTS))?;
    let mut command = Command::new(jvmprobe());
    command.args(["--pid", &jvm.0.pid().to_string(), "-t", "Counts", "-o", "run.jvmprobe"]);
    let mut tracer = Tracer::start(command.env("SUDO_UID", "1234").env("SUDO_GID", "5678"))?.0;
    jvm.play()?;
    let file = tracer.folder.path().join("run.jvmprobe");
    let read = || Recording::copy(&file)?.json(&[]);
    eventually(|| {
        (total(&read()?, "𝒳", "calls") == 1).then_some(()).context("the last call is not recorded yet")
    })?;
    // The chunk that has the last call may have been read while the others were still being made.
    let seen = read()?["duration_ns"].clone();
    eventually(|| (read()?["duration_ns"] != seen).then_some(()).context("no further chunk"))?;
    tracer.signal(Signal::KILL)?;
    tracer.finish()?;

    let report = read()?;
    assert_eq!((total(&report, "pair", "calls"), total(&report, "fibonacci", "calls")), (1000, 1973));
    assert_contains(&report["notes"].to_string(), "The recording is cut short");
    assert_eq!(fs::metadata(&file).map(|file| (file.uid(), file.gid()))?, (1234, 5678));
    jvm.finish().map(drop)
}

fn a_full_disk_keeps_the_whole_chunks_and_the_report(jdk: &Jdk) -> Result<()> {
    let jvm = Jvm::start(jdk.java().arg("Awkward"))?;
    // The small disk lasts only as long as this shell's mount namespace.  It is filled once a chunk is on it.
    let script = r#"mkdir disk && mount -t tmpfs -o size=1m tmpfs disk || exit
        "$0" --pid "$1" --rate 1000 -o disk/run.jvmprobe & echo pid=$!
        while kill -0 $! && ! "$0" report disk/run.jvmprobe > /dev/null 2>&1; do sleep 0.2; done
        cat /dev/zero > disk/filler; wait $!; echo status=$?; cp disk/run.jvmprobe ."#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(jvmprobe()).arg(jvm.0.pid().to_string());
    let mut shell = Running::spawn(&mut command)?;
    assert_contains(&shell.wait_for("jvmprobe: cannot write to disk/run.jvmprobe")?, "No space left");
    output_of(Command::new("kill").arg(&shell.facts()["pid"]))?;
    shell.finish()?;
    assert_eq!(shell.facts()["status"], "1");
    assert_contains(&shell.text(), "Methods by self CPU");

    let recording = Recording::copy(&shell.folder.path().join("run.jvmprobe"))?;
    assert_eq!(fs::metadata(recording.path("run.jvmprobe"))?.len() % 4096, 0, "it ends with a full page");
    assert_contains(&recording.text("out.txt", &[])?, "The recording is cut short after");
    Ok(())
}

fn filters_keep_their_share(_: &Jdk) -> Result<()> {
    let shop = Recording::shop()?;
    // Seconds, calls of `price`, its milliseconds, and threads.
    for (options, expected) in [
        (&[][..], [10, 350, 5500, 2]),
        (&["--from", "2s", "--to", "5.2s"], [3, 105, 1650, 2]),
        (&["--from", "9"], [1, 35, 550, 2]),
        (&["--thread", "ma*"], [10, 300, 3000, 1]),
        (&["--thread", "79", "--to", "4s"], [4, 20, 1000, 1]),
        (&["--thread", synthetic::AWKWARD, "--thread", "main"], [10, 350, 5500, 2]),
    ] {
        let report = shop.json(options)?;
        let (seconds, threads) =
            (report["duration_ns"].as_u64().unwrap() / 1_000_000_000, rows(&report["threads"]).count());
        let found = [
            seconds,
            total(&report, "price", "calls"),
            total(&report, "price", "self_cpu_ns") / 1_000_000,
            threads as u64,
        ];
        assert_eq!(found, expected, "{options:?}");
        let cut = Recording::copy(&shop.render("cut.jvmprobe", options)?)?;
        assert_eq!(cut.json(&[])?, report, "{options:?}");
    }
    assert_contains(
        &shop.text("out.txt", &["--from", "2s", "--to", "5s"])?,
        "This covers 2.00 s to 5.00 s of 10.0 s.",
    );
    assert_contains(&shop.text("out.txt", &["--focus", "Shop::price"])?, "300 from acme.Shop.serve");
    let focused = shop.text("out.folded", &["--focus", "price"])?;
    assert_eq!(focused, "acme.Shop.serve;acme.Shop.price 3000000000\nacme.Shop.price 2500000000\n");
    Ok(())
}

fn bad_files_get_one_message_and_nothing_is_overwritten(_: &Jdk) -> Result<()> {
    let shop = Recording::shop()?;
    let whole = fs::read(shop.path("run.jvmprobe"))?;
    let changed = |at: usize| [&whole[..at], &[whole[at] ^ 64], &whole[at + 1..]].concat();
    fs::write(shop.path("old.txt"), "kept")?;
    for (bytes, message) in [
        (b"FLR\0 a flight recording".to_vec(), "it is not a jvmprobe recording"),
        (Vec::new(), "it is empty"),
        (changed(8), "it has format version 65, and this jvmprobe reads up to"),
        (changed(whole.len() - 40), "`jvmprobe report --to 9000ms` reads the part before"),
    ] {
        fs::write(shop.path("bad"), bytes)?;
        let said = shop.refusal(&["report", "bad", "-o", "old.txt", "-o", "new.txt"])?;
        assert_contains(&said, message);
        assert_eq!(said.lines().count(), 1);
    }
    assert_contains(
        &output_of(&mut shop.command(&["report", "bad", "--to", "9000ms"]))?,
        "the rest is corrupt",
    );
    for (options, message) in [
        (&["-o", "./run.jvmprobe"][..], "would be overwritten"),
        (&["-o", "new.txt", "-o", "new.txt"], "would be overwritten"),
        (&["-o", "missing/a.html"], "cannot write to missing/a.html"),
        (&["--from", "1m"], "the recording lasts 10.0 s"),
        (&["--thread", "mian"], "matches no thread; the busiest are 'main'"),
    ] {
        assert_contains(&shop.refusal(&[&["report", "run.jvmprobe"], options].concat())?, message);
    }
    assert!(fs::read(shop.path("run.jvmprobe"))? == whole && !shop.path("new.txt").exists());
    assert_eq!(fs::read_to_string(shop.path("old.txt"))?, "kept");
    Ok(())
}

fn diff_compares_by_the_second(_: &Jdk) -> Result<()> {
    let shop = Recording::shop()?;
    synthetic::shop(&shop.path("short.jvmprobe"), 4, 1)?;
    synthetic::shop(&shop.path("busy.jvmprobe"), 4, 2)?;
    let diff = |arguments: &[&str]| output_of(shop.command(&["diff", "run.jvmprobe"]).args(arguments));
    assert_contains(&diff(&["short.jvmprobe"])?, "Nothing changed.");

    let text = diff(&["busy.jvmprobe"])?;
    // 5,500 samples of 1 ms in 10 s, and 3,400 in 4 s: 1.96 * sqrt(55 + 212.5) is 32.1.
    assert_contains(&text, "550 ms 850 ms +300 ms +55% ±32.1 ms acme.Shop.price");
    assert_contains(&text, "30.0 60.0 +30.0 +100% Shop.serve > Shop.price");
    assert!(!text.contains('\x1b'));
    diff(&["busy.jvmprobe", "--focus", "price", "-o", "diff.json"])?;
    let changes: Value = serde_json::from_slice(&fs::read(shop.path("diff.json"))?)?;
    assert_eq!((rows(&changes["methods"]).count(), rows(&changes["edges"]).count()), (1, 2));
    assert_eq!(changes["methods"][0]["calls_per_s"], json!({"old": 35.0, "new": 65.0, "margin": 0.0}));
    Ok(())
}
