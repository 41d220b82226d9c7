//! What `cargo xtask dist` builds, used away from the checkout.

use super::{COUNTS, FORMATS, every_format};
use crate::assert_contains;
use anyhow::{Result, ensure};
use jvmprobe_tests::{Browser, Jdk, Jvm, Tomcat, Tracer, dist_file, output_of, setup};
use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    process::Command,
    time::Duration,
};
use tempfile::TempDir;

const OLDEST: &[u32] = &[8];
pub const CASES: &[crate::Case] = &[
    ("views::package::a_user_finds_the_hot_path_of_tomcat", crate::ONE, a_user_finds_the_hot_path_of_tomcat),
    ("views::package::the_helper_loads_on_old_glibc", OLDEST, the_helper_loads_on_old_glibc),
];

const NOBODY: u32 = 65_534;

fn a_user_finds_the_hot_path_of_tomcat(jdk: &Jdk) -> Result<()> {
    let home = TempDir::new()?;
    chown(&home, Some(NOBODY), Some(NOBODY))?;
    let root = home.path().join("root");
    // A root and a database of its own, which does not know of the system's libc.
    fs::create_dir_all(root.join("var/lib/dpkg/updates"))?;
    let mut dpkg = Command::new("dpkg");
    dpkg.arg(format!("--root={}", root.display())).args([
        "--log=/dev/null",
        "--force-depends",
        "--path-include=*",
        "--install",
    ]);
    output_of(dpkg.arg(dist_file("deb")))?;
    let installed = |arguments: &[&str]| {
        let mut command = Command::new(root.join("usr/bin/jvmprobe"));
        command.current_dir(&home).args(arguments);
        command
    };
    let manual = output_of(Command::new("zcat").arg(root.join("usr/share/man/man1/jvmprobe-report.1.gz")))?;
    assert_contains(&manual, r"\-\-thread");
    let complete =
        r#". "$0"; COMP_WORDS=(jvmprobe rep) COMP_CWORD=1; _jvmprobe jvmprobe rep jvmprobe; echo $COMPREPLY"#;
    let completions = root.join("usr/share/bash-completion/completions/jvmprobe");
    assert_eq!(output_of(Command::new("bash").args(["-c", complete]).arg(completions))?, "report\n");

    let tomcat = Tomcat::start(jdk, &[])?;
    let load = tomcat.load("/catalog", 4, Duration::from_secs(200))?;
    let mut record = installed(&["--pid", &tomcat.pid().to_string(), "-d", "5s", "-o", "run.jvmprobe"]);
    output_of(record.env("SUDO_UID", NOBODY.to_string()).env("SUDO_GID", NOBODY.to_string()))?;
    assert_eq!(load.stop()?.failed, 0);
    tomcat.jvm.finish()?;

    // The JVM's compilers are as busy as the server at first.
    let mut report = installed(&["report", "run.jvmprobe", "--thread", "http-*-exec-*"]);
    output_of(report.args(every_format("run")).uid(NOBODY).gid(NOBODY))?;
    for format in FORMATS.into_iter().filter(|&format| format != "pb.gz") {
        assert_contains(&fs::read_to_string(home.path().join(format!("run.{format}")))?, "Http11Processor");
    }
    assert_contains(&super::pprof(&["-top"], home.path().join("run.pb.gz"))?, "CatalogServlet.doGet");
    let mut browser = Browser::start()?;
    browser.open(&home.path().join("run.html"))?;
    browser.click("#hottest")?;
    let path = browser.texts("#path td.text")?;
    assert_eq!(path.last().unwrap(), "Thread.run java.lang");
    assert_contains(&path.join(" "), "Http11Processor.service");
    Ok(())
}

/// The JVM is started by glibc 2.17's own loader, with its libraries.
fn the_helper_loads_on_old_glibc(jdk: &Jdk) -> Result<()> {
    let folder = TempDir::new()?;
    output_of(
        Command::new("tar")
            .args(["--strip-components=1", "-xf"])
            .arg(dist_file("tar.gz"))
            .current_dir(&folder),
    )?;
    let old = setup::old_glibc()?.join("lib64");
    let libraries = [
        old.clone(),
        setup::old_libgcc().with_file_name(""),
        jdk.home.join("lib/amd64/jli"),
        jdk.libjvm().with_file_name(""),
    ];
    // The launcher looks for its runtime beside the program that the kernel started.
    let loader = folder.path().join("bin/loader");
    fs::copy(old.join("ld-2.17.so"), &loader)?;
    std::os::unix::fs::symlink(jdk.home.join("jre"), folder.path().join("jre"))?;
    let mut java = Command::new(loader);
    java.arg("--library-path").arg(std::env::join_paths(libraries)?).arg(jdk.tool("java"));
    let mut jvm = Jvm::start(java.args(jdk.java().get_args()).args(COUNTS))?;
    ensure!(
        fs::read_to_string(format!("/proc/{}/maps", jvm.0.pid()))?.contains("libc-2.17.so"),
        "another libc"
    );

    let options = Tracer::command(&["-t", "Counts", "--budget", "off", "--pid", &jvm.0.pid().to_string()]);
    let tracer = Tracer::start(Command::new(folder.path().join("bin/jvmprobe")).args(options.get_args()))?;
    jvm.play()?;
    assert_eq!(tracer.stop()?.number("Counts.fibonacci", "calls"), 1973);
    jvm.finish().map(drop)
}
