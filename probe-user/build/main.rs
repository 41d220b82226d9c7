//! Builds the two things that the binary embeds: the kernel programs and the JVMTI helper.

mod ebpf;

use anyhow::{Context, Result, ensure};
use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Names an eBPF object to embed in place of the one built here.
const PREBUILT: &str = "JVMPROBE_EBPF_OBJECT";

/// Names the root of the glibc that the helper is linked against. It loads on that version and later ones.
const HELPER_SYSROOT: &str = "JVMPROBE_HELPER_SYSROOT";

fn main() -> Result<()> {
    for input in ["probe-ebpf", "probe-common", "jvm-helper", "Cargo.toml", "Cargo.lock"] {
        println!("cargo:rerun-if-changed=../{input}");
    }
    println!("cargo:rerun-if-env-changed={PREBUILT}");
    println!("cargo:rerun-if-env-changed={HELPER_SYSROOT}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let target = env::var("TARGET")?;
    ensure!(target == "x86_64-unknown-linux-gnu", "jvmprobe runs on x86-64 Linux with glibc, not {target}");

    // Shared by every profile and by clippy, since the nested builds are the same for all of them.
    let nested = out.ancestors().nth(4).context("OUT_DIR is not inside a target folder")?.join("embedded");

    let object = out.join("probes.o");
    if let Ok(prebuilt) = env::var(PREBUILT) {
        println!("cargo:rerun-if-changed={prebuilt}");
        fs::copy(&prebuilt, &object).with_context(|| format!("cannot read {PREBUILT}={prebuilt}"))?;
    } else {
        let ir = nested.join("probes.ll");
        run(cargo("probe-ebpf", "ebpf", &target, &nested, ebpf::RUSTC_FLAGS)?
            .args(["--features=standalone", "--crate-type=staticlib", "--"])
            .arg(format!("--emit=llvm-ir={}", ir.display())))?;
        ebpf::link(&fs::read_to_string(&ir)?, &object)?;
    }

    let mut helper = cargo("jvm-helper", "helper", &target, &nested, &[])?;
    if let Ok(root) = env::var(HELPER_SYSROOT) {
        let flags = [format!("--sysroot={root}"), format!("-B{root}/usr/lib64"), "-Wl,-z,defs".into()];
        helper.arg("--").args(flags.map(|flag| format!("-Clink-arg={flag}")));
    }
    run(&mut helper)?;
    fs::copy(nested.join(target).join("helper/libjvm_helper.so"), out.join("helper.so"))?;
    Ok(())
}

fn cargo(package: &str, profile: &str, target: &str, folder: &Path, flags: &[&str]) -> Result<Command> {
    let mut command = Command::new(env::var("CARGO")?);
    command
        .args(["rustc", "--locked", "--lib", "--package", package, "--profile", profile, "--target", target])
        .arg("--target-dir")
        .arg(folder)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    Ok(command)
}

fn run(command: &mut Command) -> Result<()> {
    ensure!(command.status()?.success(), "{command:?} failed; its errors are above");
    Ok(())
}
