//! What the live tests, the demo and the benchmark share: JDKs, Java programs, and running both sides.

mod browser;
mod jdk;
mod process;
mod report;
pub mod setup;
pub mod synthetic;
mod terminal;
mod tomcat;

pub use browser::Browser;
pub use jdk::Jdk;
pub use process::{Jvm, Running, Tracer, eventually, output_of};
pub use report::Report;
pub use terminal::Terminal;
pub use tomcat::{Load, Served, Tomcat};

use std::path::{Path, PathBuf};

pub const H2_JAR: &str = "/usr/share/java/h2.jar";
pub const TOMCAT_JAR: &str = "/usr/share/java/tomcat10-embed-core.jar";

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("tests/ is inside the workspace")
}

pub fn target_folder() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR").map_or_else(|| workspace().join("target"), PathBuf::from)
}

/// The release binary, which is what users run.
pub fn jvmprobe() -> PathBuf {
    target_folder().join("release/jvmprobe")
}

/// What `cargo xtask dist` builds: `deb` or `tar.gz`.
pub fn dist_file(extension: &str) -> PathBuf {
    let version = env!("CARGO_PKG_VERSION");
    target_folder().join("dist").join(match extension {
        "deb" => format!("jvmprobe_{version}_amd64.deb"),
        _ => format!("jvmprobe-{version}-x86_64-linux.{extension}"),
    })
}
