//! Installs what is missing, and says so.

use crate::{H2_JAR, Jdk, TOMCAT_JAR};
use anyhow::{Context, Result, ensure};
use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::Command,
};

/// Names the folder for downloaded JDKs. It is passed through `sudo`, which changes `HOME`.
const CACHE: &str = "JVMPROBE_CACHE";

pub fn cache() -> PathBuf {
    let default = || env::home_dir().unwrap_or_default().join(".cache/jvmprobe");
    env::var_os(CACHE).map_or_else(default, PathBuf::from)
}

pub(crate) fn jdk_folder(version: u32) -> PathBuf {
    cache().join(format!("jdk-{version}"))
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(status.success(), "{command:?} failed ({status})");
    Ok(())
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut command = Command::new("sudo");
    command.arg("env").arg(format!("{CACHE}={}", cache().display()));
    let is_ours =
        |name: &str| name == "CARGO_TARGET_DIR" || (name.starts_with("JAVA") && name.ends_with("_HOME"));
    command
        .args(env::vars().filter(|(name, _)| is_ours(name)).map(|(name, value)| format!("{name}={value}")));
    command.arg(program);
    command
}

/// Installs a Debian package unless `evidence` exists.
pub fn package(name: &str, evidence: &str) -> Result<()> {
    if Path::new(evidence).exists() {
        return Ok(());
    }
    eprintln!("Installing {name} with apt-get, since there is no {evidence}.");
    let apt = |arguments: &[&str]| {
        run(as_root("env").args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).args(arguments))
    };
    apt(&["update"])
        .and_then(|()| apt(&["install", "-y", "--no-install-recommends", name]))
        .with_context(|| format!("install {name} by hand"))
}

/// Installs what the Java programs need, and compiles those for JDK 8 to 17. Returns the JDK that did so.
pub fn programs() -> Result<Jdk> {
    let jdk = jdk(17)?;
    package("libh2-java", H2_JAR)?;
    package("libtomcat10-embed-java", TOMCAT_JAR)?;
    package("wrk", "/usr/bin/wrk")?;
    jdk.compile(8)?;
    jdk.compile(11)?;
    Ok(jdk)
}

/// Debian's JDK 17 has USDT probes; the other versions come from conda-forge.
pub fn jdk(version: u32) -> Result<Jdk> {
    if let Ok(found) = Jdk::find(version) {
        return Ok(found);
    }
    if version == 17 {
        package("openjdk-17-jdk-headless", "/usr/lib/jvm/java-17-openjdk-amd64/bin/javac")?;
    } else {
        conda(&[&format!("openjdk={version}")], &jdk_folder(version))
            .with_context(|| format!("install micromamba, or set JAVA{version}_HOME to a JDK {version}"))?;
    }
    Jdk::find(version)
}

/// Installs the programs that read what jvmprobe writes.
pub fn readers() -> Result<()> {
    package("chromium-headless-shell", "/usr/bin/chromium-headless-shell")?;
    package("fonts-liberation", "/usr/share/doc/fonts-liberation")?;
    package("curl", "/usr/bin/curl")?;
    package("golang-go", "/usr/bin/go")?;
    package("tmux", "/usr/bin/tmux")?;
    package("valgrind", "/usr/bin/callgrind_annotate")?;
    if !prometheus().exists() {
        // Installed, it would start a service that listens on every address.
        eprintln!("Unpacking Debian's Prometheus into {}.", cache().display());
        std::fs::create_dir_all(cache())?;
        let download = tempfile::TempDir::new()?;
        let unpack = r#"apt-get -qq download prometheus && dpkg-deb --extract prometheus_*.deb "$0""#;
        let fetch = || {
            run(Command::new("sh")
                .args(["-c", unpack])
                .arg(cache().join("prometheus"))
                .current_dir(&download))
        };
        fetch().or_else(|_| run(as_root("apt-get").args(["-qq", "update"])).and_then(|()| fetch()))?;
    }
    Ok(())
}

pub fn prometheus() -> PathBuf {
    cache().join("prometheus/usr/bin/prometheus")
}

/// The root of a glibc 2.17 from conda-forge, for the packaged helper to be linked against.
pub fn old_glibc() -> Result<PathBuf> {
    let folder = cache().join("glibc-2.17");
    if !old_libgcc().exists() {
        conda(&["sysroot_linux-64=2.17", "libgcc"], &folder).context("install micromamba")?;
    }
    Ok(folder.join("x86_64-conda-linux-gnu/sysroot"))
}

/// One that works with [`old_glibc`], as that of an old system does.
pub fn old_libgcc() -> PathBuf {
    cache().join("glibc-2.17/lib/libgcc_s.so.1")
}

fn conda(packages: &[&str], folder: &Path) -> Result<()> {
    eprintln!("Installing {} from conda-forge into {}.", packages.join(" and "), folder.display());
    run(Command::new("micromamba")
        .args(["create", "-y", "-q", "--no-deps", "-c", "conda-forge", "-p"])
        .arg(folder)
        .args(packages))
}
