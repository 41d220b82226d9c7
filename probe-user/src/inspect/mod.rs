//! Commands that never signal or change a JVM: `list`, `doctor` and `agent`.

mod doctor;
mod list;

use crate::{capture::HELPER_LIBRARY, output::printable};
use anyhow::{Context, Result};
use std::{
    fs::File,
    io::{self, Write},
    path::PathBuf,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the JVMs on this host, those in containers too
    List,
    /// Say what will work on this kernel and JVM, and why the rest will not
    Doctor {
        /// Look at the JVM with this process id as well
        #[arg(short, long)]
        pid: Option<u32>,
    },
    /// Write a library for -agentpath:FILE, with which a JVM keeps its compiled code at the first --trace
    Agent { file: PathBuf },
}

impl Command {
    /// Returns the exit status.
    pub fn run(&self) -> Result<u8> {
        let (lines, status) = match self {
            Self::List => (list::table()?, 0),
            Self::Doctor { pid } => doctor::examine(*pid)?,
            Self::Agent { file } => {
                // Writing over a library would crash the JVMs that have it mapped.
                File::create_new(file)
                    .and_then(|mut new| new.write_all(HELPER_LIBRARY))
                    .with_context(|| format!("cannot create {}", file.display()))?;
                (vec![format!("-agentpath:{}", file.canonicalize()?.display())], 0)
            }
        };
        match lines.iter().try_for_each(|line| writeln!(io::stdout(), "{}", printable(line))) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(status),
        }
    }
}
