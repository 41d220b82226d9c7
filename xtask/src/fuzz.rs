//! Runs libFuzzer on a parser. The inputs that it keeps, and any that fail, stay in `target/fuzz`.

use anyhow::Result;
use clap::ValueEnum;
use jvmprobe_tests::{setup, target_folder};
use std::{fs, process::Command};

#[derive(clap::Args)]
pub struct Options {
    parser: Parser,
    #[arg(long, default_value_t = 300)]
    seconds: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Parser {
    /// The class rewriter
    Classes,
    /// USDT notes and their arguments
    Notes,
    /// Messages between the loader and the helper
    Messages,
}

const LIBFUZZER: &str = "/usr/lib/llvm-14/lib/libFuzzer.a";
const TARGET: &str = "x86_64-unknown-linux-gnu";
const FLAGS: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares -Coverflow-checks -Cpanic=abort";

pub fn run(options: &Options) -> Result<()> {
    setup::package("libfuzzer-14-dev", LIBFUZZER)?;
    setup::package("g++", "/usr/bin/g++")?;
    let jdk = setup::programs()?;
    let name =
        options.parser.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
    let folder = target_folder().join("fuzz");
    let (fuzzer, corpus) = (folder.join("fuzzer"), folder.join(&name));
    fs::create_dir_all(&corpus)?;

    let build = [
        "rustc",
        "--release",
        "--locked",
        "--package",
        "jvmprobe-fuzz",
        "--crate-type",
        "staticlib",
        "--target",
        TARGET,
    ];
    setup::run(crate::cargo().args(build).arg("--target-dir").arg(&folder).env("RUSTFLAGS", FLAGS))?;
    let library = folder.join(TARGET).join("release/libjvmprobe_fuzz.a");
    setup::run(Command::new("g++").arg(LIBFUZZER).arg(library).arg("-o").arg(&fuzzer))?;

    match options.parser {
        Parser::Classes => jvmprobe_tests::Jdk::copy_classes(&corpus)?,
        Parser::Notes => {
            let mut objcopy = Command::new("objcopy");
            objcopy
                .args(["--dump-section", ".note.stapsdt=libjvm"])
                .arg(jdk.libjvm())
                .arg(folder.join("libjvm.so"));
            setup::run(objcopy.current_dir(&corpus))?;
        }
        Parser::Messages => {}
    }
    let limits = ["-max_len=4096", "-timeout=10", "-rss_limit_mb=1024", "-print_final_stats=1"];
    let mut fuzz = Command::new(fuzzer);
    fuzz.args(limits).arg(format!("-max_total_time={}", options.seconds)).arg(&name);
    setup::run(fuzz.env("JVMPROBE_FUZZ", &name).current_dir(folder))
}
