//! Asks the kernel what it will accept, without probing any process.

use super::{btf, programs::OBJECT, timer::Timer};
use anyhow::{Context, Result, bail, ensure};
use aya::{EbpfLoader, programs::Program};
use std::os::fd::AsFd;

/// Loads every kernel program, and returns how many there are.
pub fn load_programs() -> Result<usize> {
    btf::task_offsets()?;
    let mut ebpf = EbpfLoader::new().btf(None).load(OBJECT).context("the kernel refused the maps")?;
    let (mut loaded, mut refused) = (0, Vec::new());
    for (name, program) in ebpf.programs_mut() {
        match load(program) {
            Ok(()) => loaded += 1,
            Err(error) => {
                log::debug!("{name}: {error:#}");
                refused.push(format!("{name} ({})", error.root_cause()));
            }
        }
    }
    refused.sort();
    ensure!(refused.is_empty(), "the kernel refused {}; -v shows why", refused.join(", "));
    Ok(loaded)
}

fn load(program: &mut Program) -> Result<()> {
    match program {
        Program::UProbe(program) => program.load()?,
        Program::RawTracePoint(program) => program.load()?,
        Program::PerfEvent(program) => {
            program.load()?;
            Timer::start(program.fd()?.as_fd(), 1_000_000_000)?;
        }
        _ => bail!("a kind of program that this check does not know"),
    }
    Ok(())
}
