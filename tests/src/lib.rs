//! What the live tests, the demo and the benchmark share: JDKs, Java programs, and running both sides.

mod jdk;
mod process;
mod report;
pub mod setup;
mod tomcat;

pub use jdk::Jdk;
pub use process::{Jvm, Running, Tracer};
pub use report::Report;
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
