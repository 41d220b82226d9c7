//! What is shown live, in a real terminal.

use super::AWKWARD_CLASS;
use crate::{METHOD_PROBES, assert_contains, cases};
use anyhow::{Context, Result};
use jvmprobe_tests::{Jdk, Jvm, Terminal, eventually, jvmprobe, output_of, synthetic::AWKWARD_SHOWN};
use std::{path::Path, process::Command};

cases! {
    every_page_shows_the_jvm on ONE,
    the_terminal_is_restored_on_every_exit on ONE,
    slow_calls_are_told_as_they_happen on ONE,
}

fn assert_restored(terminal: &Terminal) -> Result<()> {
    terminal.sees(&["status=0", "modes=kept"])?;
    let modes = terminal.tmux(&["display-message", "-p", "#{alternate_on} #{cursor_flag}"])?;
    assert_eq!(modes, "0 1\n", "the first screen, with a cursor");
    Ok(())
}

fn every_page_shows_the_jvm(jdk: &Jdk) -> Result<()> {
    let (mut jvm, terminal) = (Jvm::start(jdk.java().arg("Awkward"))?, Terminal::open()?);
    terminal.run(&format!("top --pid {} --trace 'Awkward,*=.run'", jvm.0.pid()))?;
    terminal.sees(&["Self CPU Total CPU Calls/s", "Awkward.step", "(weave)"])?;
    terminal.press(&["/", "rd.step", "Enter", "Enter"])?;
    terminal.sees(&[&format!("from {AWKWARD_CLASS}.run"), "==> Awkward.step"])?;
    terminal.press(&["Up", "Enter"])?;
    terminal.sees(&[&format!("==> {AWKWARD_CLASS}.run"), "calls Awkward.step"])?;
    terminal.press(&["Escape"])?;
    terminal.sees(&["==> Awkward.step"])?;
    terminal.press(&["2"])?;
    terminal.sees(&[
        "Tid Thread",
        "Finalizer (waiting throughout)",
        &AWKWARD_SHOWN[..AWKWARD_SHOWN.len() - 1],
    ])?;

    for (page, line) in [("3", "in Awkward.hold"), ("4", "Collect")] {
        terminal.press(&[page])?;
        jvm.play()?;
        terminal.sees(&[line])?;
    }
    terminal.press(&["1", "Space"])?;
    terminal.sees(&["Paused."])?;
    for [columns, lines] in [["1", "1"], ["20", "6"], ["120", "40"]] {
        terminal.tmux(&["resize-window", "-x", columns, "-y", lines])?;
        terminal.press(&["End", "s", "PageUp"])?;
    }
    terminal.press(&["Space"])?;
    jvm.finish()?;
    terminal.sees(&["The JVM has exited."])?;
    terminal.press(&["q"])?;
    assert_restored(&terminal)
}

fn the_terminal_is_restored_on_every_exit(jdk: &Jdk) -> Result<()> {
    let sampled = Jvm::start(jdk.java().arg("Awkward"))?;
    let probed = Jvm::start(jdk.java().args([METHOD_PROBES, "Awkward"]))?;
    let terminal = Terminal::open()?;
    for (jvm, source, exit) in [
        (&probed, "(usdt)", "C-c"),
        (&sampled, "(sample)", "-TERM"),
        (&sampled, "", "-INT"),
        (&sampled, "", "-HUP"),
        (&sampled, "", "-QUIT"),
    ] {
        terminal.run(&format!("top --pid {}", jvm.0.pid()))?;
        terminal.sees(&["1 Methods", source, if source.is_empty() { "" } else { "Awkward.step" }])?;
        match exit {
            "C-c" => terminal.press(&[exit])?,
            _ => drop(output_of(Command::new("kill").args([exit, &terminal.pid()?.to_string()]))?),
        }
        assert_restored(&terminal)?;
    }

    terminal.run(&format!("top --pid {}", sampled.0.pid()))?;
    terminal.sees(&["1 Methods"])?;
    let status = Path::new("/proc").join(terminal.pid()?.to_string()).join("status");
    drop(terminal);
    let has_ended = || std::fs::read_to_string(&status).map_or(true, |status| status.contains("zombie"));
    eventually(|| has_ended().then_some(()).context("top outlives its terminal"))?;

    let piped = Command::new(jvmprobe()).args(["top", "--pid", &sampled.0.pid().to_string()]).output()?;
    assert_contains(&String::from_utf8(piped.stderr)?, "top needs a terminal");
    probed.finish().and(sampled.finish()).map(drop)
}

fn slow_calls_are_told_as_they_happen(jdk: &Jdk) -> Result<()> {
    let (mut jvm, terminal) = (Jvm::start(jdk.java().arg("Awkward"))?, Terminal::open()?);
    terminal.run(&format!("--pid {} --trace Awkward.hold --slow 150ms -o report.txt", jvm.0.pid()))?;
    terminal.sees(&["Tracing"])?;
    jvm.play()?;
    terminal.sees(&[
        "slow call at",
        "in Awkward.hold on \"holder\"",
        "; sleep or I/O: ",
        "Ctrl-C for the report",
    ])?;
    output_of(Command::new("kill").arg(terminal.pid()?.to_string()))?;
    assert_restored(&terminal)?;
    jvm.finish().map(drop)
}
