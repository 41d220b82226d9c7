//! The project's commands: `cargo xtask demo`, `test` and `bench`. Each installs what it lacks.

mod bench;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use jvmprobe_tests::{
    Jdk, Running, jvmprobe,
    setup::{self, run},
    workspace,
};
use serde_json::Value;
use std::{
    env,
    process::{Command, Stdio},
};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start a sample JVM, attach to it, and print a sampled and a counted report
    Demo,
    /// Run the unit tests, and the live tests on five JDKs
    Test {
        /// Run only the tests that have this in their name
        filter: Option<String>,
    },
    /// Measure jvmprobe beside JFR, bpftrace and async-profiler
    Bench(bench::Options),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo => demo(),
        Task::Test { filter } => test(filter),
        Task::Bench(options) => bench::run(&options),
    }
}

fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(workspace());
    cargo
}

/// Builds jvmprobe and the Java programs. Returns the JDK that compiled them.
fn build() -> Result<Jdk> {
    run(cargo().args(["build", "--release", "--locked"]))?;
    setup::programs()
}

fn demo() -> Result<()> {
    let jdk = build()?;
    eprintln!("Starting the H2 database on a stock JVM, and letting it warm up.");
    let mut jvm = Running::spawn(jdk.java().args(["Sql", "600"]))?;
    for _ in 0..3 {
        jvm.next_line()?.with_context(|| format!("the JVM ended:\n{}", jvm.text()))?;
    }
    for (shown, options) in [("", &[][..]), (" --trace 'org.h2.*'", &["--trace", "org.h2.*"])] {
        eprintln!("\n$ sudo jvmprobe --pid {} -d 10s{shown}", jvm.pid());
        run(setup::as_root(jvmprobe()).args(["--pid", &jvm.pid().to_string(), "-d", "10s"]).args(options))?;
    }
    Ok(())
}

fn test(filter: Option<String>) -> Result<()> {
    build()?;
    for version in Jdk::VERSIONS {
        setup::jdk(version)?;
    }
    setup::jdk(21)?.compile(21)?;

    // Only the test binaries run as root, so that the build's files stay the user's.
    let packages = ["probe-common", "jvmprobe", "jvmprobe-tests"].map(|package| ["--package", package]);
    let mut build = cargo();
    build
        .args(["test", "--release", "--locked", "--no-run", "--message-format=json-render-diagnostics"])
        .args(packages.as_flattened());
    let built = build.stderr(Stdio::inherit()).output()?;
    ensure!(built.status.success(), "the tests did not compile");
    for message in serde_json::Deserializer::from_slice(&built.stdout).into_iter::<Value>().flatten() {
        if let Some(binary) = message["executable"].as_str().filter(|_| message["profile"]["test"] == true) {
            run(setup::as_root(binary).args(&filter))?;
        }
    }
    Ok(())
}
