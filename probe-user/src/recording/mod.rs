//! A file of chunks, as `docs/recording.md` describes it. Needs neither root nor a JVM.

mod codec;
mod file;
mod filter;
#[cfg(test)]
mod tests;

pub use file::Writer;
pub use filter::Filter;

use crate::{
    ledger::Ledger,
    model::{Chunk, Profile},
};
use anyhow::{Context, Result};
use file::Reader;
use std::{fs::File, io::BufReader, path::Path};

/// Gives `each` the chunks of a recording, as far as they pass the filter.
pub fn replay(path: &Path, filter: &Filter, mut each: impl FnMut(Chunk)) -> Result<()> {
    let read = |each: &mut dyn FnMut(Chunk)| {
        let mut all = || Reader::open(BufReader::new(File::open(path)?))?.read(filter.to_ns, each);
        all().with_context(|| format!("cannot read {}", path.display()))
    };
    if filter.is_empty() {
        return read(&mut each);
    }
    // A thread may get its name long after its first figures.
    let mut survey = filter.survey();
    read(&mut |chunk| survey.add(chunk))?;
    let sieve = survey.sieve()?;
    read(&mut |chunk| each(sieve.apply(chunk)))
}

pub fn load(path: &Path, filter: &Filter) -> Result<Profile> {
    let mut ledger = Ledger::default();
    replay(path, filter, |chunk| ledger.add(chunk))?;
    Ok(ledger.profile())
}
