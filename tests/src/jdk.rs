//! Finds the JDKs, and compiles the Java programs.

use crate::{H2_JAR, TOMCAT_JAR, setup, target_folder, workspace};
use anyhow::{Context, Result};
use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

#[derive(Clone)]
pub struct Jdk {
    pub version: u32,
    pub home: PathBuf,
}

impl Jdk {
    pub const VERSIONS: [u32; 5] = [8, 11, 17, 21, 25];

    /// Looks at `JAVA<version>_HOME`, then at the system's JDKs, then at those that xtask installed.
    pub fn find(version: u32) -> Result<Self> {
        let installed = setup::jdk_folder(version);
        let homes = [
            env::var_os(format!("JAVA{version}_HOME")).unwrap_or_default().into(),
            format!("/usr/lib/jvm/java-{version}-openjdk-amd64").into(),
            format!("/usr/lib/jvm/temurin-{version}-jdk-amd64").into(),
            installed.join("lib/jvm"),
            installed,
        ];
        let home =
            homes.into_iter().find(|home: &PathBuf| home.is_absolute() && home.join("bin/javac").exists());
        Ok(Self {
            version,
            home: home.with_context(|| format!("no JDK {version}; `cargo xtask test` installs it"))?,
        })
    }

    pub fn tool(&self, name: &str) -> PathBuf {
        self.home.join("bin").join(name)
    }

    pub fn libjvm(&self) -> PathBuf {
        self.home.join(if self.version == 8 {
            "jre/lib/amd64/server/libjvm.so"
        } else {
            "lib/server/libjvm.so"
        })
    }

    pub fn has_usdt_notes(&self) -> bool {
        Command::new("grep")
            .args(["-qF", ".note.stapsdt"])
            .arg(self.libjvm())
            .status()
            .is_ok_and(|status| status.success())
    }

    /// `java` with the test programs, H2 and Tomcat on its class path.
    pub fn java(&self) -> Command {
        let mut command = Command::new(self.tool("java"));
        command.arg("-cp").arg(class_path());
        command
    }

    /// Compiles the programs of `tests/java/<level>`.
    pub fn compile(&self, level: u32) -> Result<()> {
        fs::create_dir_all(classes())?;
        let sources = fs::read_dir(workspace().join(format!("tests/java/{level}")))?
            .flatten()
            .map(|entry| entry.path());
        let mut javac = Command::new(self.tool("javac"));
        javac
            .args(["-g", "-nowarn", "-Xlint:-options", "-encoding", "UTF-8", "-cp"])
            .arg(class_path())
            .arg("-d")
            .arg(classes());
        if self.version != level {
            javac.args(["--release", &level.to_string()]);
        }
        setup::run(javac.args(sources))
    }

    /// A copy of the compiled programs that any user can read.
    pub fn copy_classes(to: &Path) -> Result<()> {
        setup::run(Command::new("cp").arg("-rT").arg(classes()).arg(to))?;
        setup::run(Command::new("chmod").args(["-R", "a+rX"]).arg(to))
    }
}

fn classes() -> PathBuf {
    target_folder().join("java")
}

fn class_path() -> String {
    format!("{}:{H2_JAR}:{TOMCAT_JAR}", classes().display())
}
