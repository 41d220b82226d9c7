//! The tarball and the Debian package.

use anyhow::{Context, Result};
use jvmprobe_tests::{dist_file, jvmprobe, output_of, setup, workspace};
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};
use tempfile::TempDir;

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/jvmprobe"),
    ("zsh", "share/zsh/vendor-completions/_jvmprobe"),
    ("fish", "share/fish/vendor_completions.d/jvmprobe.fish"),
];

static HELPER_SYSROOT: OnceLock<PathBuf> = OnceLock::new();

/// This build and those that follow link the helper against the oldest glibc, since a JVM's container may be older
/// than its host.
pub fn run() -> Result<()> {
    let _ = HELPER_SYSROOT.set(setup::old_glibc()?);
    crate::build_jvmprobe()?;
    pack()
}

/// So that no test passes on the packages of an earlier build.
pub fn remove() {
    ["deb", "tar.gz"].into_iter().for_each(|extension| drop(fs::remove_file(dist_file(extension))));
}

pub fn build_environment() -> Option<(&'static str, &'static PathBuf)> {
    HELPER_SYSROOT.get().map(|root| ("JVMPROBE_HELPER_SYSROOT", root))
}

fn pack() -> Result<()> {
    let (root, [deb, tarball]) = (TempDir::new()?, ["deb", "tar.gz"].map(dist_file));
    fs::create_dir_all(deb.with_file_name(""))?;
    let prefix = root.path().join("usr");
    lay_out(&prefix)?;
    put(&root.path().join("DEBIAN/control"), &control(&prefix)?)?;
    setup::run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(root.path()))?;

    output_of(
        Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "--build"]).arg(root.path()).arg(&deb),
    )?;
    let rename = concat!("--transform=s/^usr/jvmprobe-", env!("CARGO_PKG_VERSION"), "/");
    let mut tar = Command::new("tar");
    setup::run(
        tar.current_dir(&root)
            .args(["--owner=0", "--group=0", "--sort=name", rename, "-czf"])
            .arg(&tarball)
            .arg("usr"),
    )?;
    println!("{}\n{}", deb.display(), tarball.display());
    Ok(())
}

fn put(path: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    Ok(fs::write(path, text)?)
}

fn lay_out(prefix: &Path) -> Result<()> {
    let [bin, manual, docs] =
        ["bin", "share/man/man1", "share/doc/jvmprobe"].map(|folder| prefix.join(folder));
    [&bin, &manual, &docs].into_iter().try_for_each(fs::create_dir_all)?;
    fs::copy(jvmprobe(), bin.join("jvmprobe"))?;
    setup::run(Command::new(jvmprobe()).arg("manual").arg(&manual))?;
    setup::run(Command::new("gzip").arg("-9nr").arg(&manual))?;
    for (shell, file) in COMPLETIONS {
        put(&prefix.join(file), &output_of(Command::new(jvmprobe()).args(["completions", shell]))?)?;
    }
    let texts = ["README.md", "docs", "LICENSE-APACHE", "LICENSE-MIT", "probe-ebpf/LICENSE-GPL-2.0"];
    let files = texts.map(|text| workspace().join(text)).into_iter().filter(|file| file.exists());
    setup::run(Command::new("cp").arg("-r").args(files).arg(&docs))
}

fn control(prefix: &Path) -> Result<String> {
    let versions = output_of(Command::new("readelf").arg("--version-info").arg(jvmprobe()))?;
    let minor = |word: &str| word.strip_prefix("GLIBC_2.")?.parse::<u32>().ok();
    let glibc =
        versions.split_whitespace().filter_map(minor).max().context("the binary names no glibc version")?;
    let size = output_of(Command::new("du").arg("-sk").arg(prefix))?;
    Ok(format!(
        "Package: jvmprobe\nVersion: {}\nArchitecture: amd64\nMaintainer: The jvmprobe developers\n\
         Installed-Size: {}\nDepends: libc6 (>= 2.{glibc}), libgcc-s1\nSection: devel\nPriority: optional\n\
         Description: call graphs, CPU time and waits of a running HotSpot JVM\n \
         jvmprobe attaches to a JVM with eBPF, and tells who calls whom, how often,\n \
         at what CPU cost, and what each thread waited for.\n",
        env!("CARGO_PKG_VERSION"),
        size.split_whitespace().next().unwrap_or("0"),
    ))
}
