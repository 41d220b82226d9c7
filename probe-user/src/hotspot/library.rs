//! The JVM's `libjvm.so`: its symbols and its USDT probe sites.

use super::usdt::{self, Note};
use anyhow::{Context, Result, bail};
use object::{
    Endianness, Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache, read::elf::ElfFile64,
};
use probe_common::operand::Site as Operands;
use std::{fs::File, os::fd::AsRawFd};

/// Real tables of notes have some 50 KB.
const MAX_NOTES: u64 = 4 << 20;

type Elf<'a> = ElfFile64<'a, Endianness, &'a ReadCache<&'a File>>;

pub struct Library {
    file: File,
    base: u64,
}

/// One of the places where a probe fires.
pub struct Site {
    pub probe: &'static str,
    pub address: u64,
    pub file_offset: u64,
    pub operands: Operands,
}

impl Library {
    /// `base` is where the start of the file is mapped.
    pub fn new(file: File, base: u64) -> Self {
        Self { file, base }
    }

    /// A path by which the kernel finds this very file.
    pub fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.file.as_raw_fd())
    }

    /// The file is read, not mapped: its owner could truncate it under a mapping.
    fn with_elf<T>(&self, work: impl FnOnce(&Elf<'_>, u64) -> Result<T>) -> Result<T> {
        let cache = ReadCache::new(&self.file);
        let elf = Elf::parse(&cache).context("its libjvm.so is not a 64-bit ELF file")?;
        let first = elf.segments().next().context("its libjvm.so has no segments")?;
        work(&elf, self.base.wrapping_sub(first.address()).wrapping_add(first.file_range().0))
    }

    /// The addresses of the exported symbols that start with `prefix`.
    pub fn exports(&self, prefix: &str) -> Result<Vec<(String, u64)>> {
        self.with_elf(|elf, bias| {
            let named =
                elf.dynamic_symbols().filter_map(|symbol| Some((symbol.name().ok()?, symbol.address())));
            let wanted = named.filter(|(name, _)| name.starts_with(prefix));
            Ok(wanted.map(|(name, address)| (name.to_owned(), bias.wrapping_add(address))).collect())
        })
    }

    /// `None` if the library is stripped.
    pub fn defines(&self, symbol: &str) -> Option<bool> {
        self.with_elf(|elf, _| Ok(elf.symbol_table().map(|_| elf.symbol_by_name(symbol).is_some()))).ok()?
    }

    /// Every site of these probes. Empty for a JDK that was built without them.
    pub fn sites(&self, probes: &[&'static str]) -> Result<Vec<Site>> {
        self.with_elf(|elf, bias| {
            let Some(section) = elf.section_by_name(".note.stapsdt") else { return Ok(Vec::new()) };
            if section.size() > MAX_NOTES {
                bail!("libjvm.so has {} bytes of USDT notes, which is not plausible", section.size());
            }
            let anchor = elf.section_by_name(".stapsdt.base").map(|section| section.address());
            let symbol = |name: &str| Some(bias.wrapping_add(elf.symbol_by_name(name)?.address()));
            let site = |note: Note<'_>, probe| {
                let address = note.address(anchor);
                let file_offset = elf.segments().find_map(|segment| {
                    let inside =
                        address.checked_sub(segment.address()).filter(|&inside| inside < segment.size())?;
                    segment.file_range().0.checked_add(inside)
                });
                anyhow::Ok(Site {
                    probe,
                    address: bias.wrapping_add(address),
                    file_offset: file_offset
                        .with_context(|| format!("the probe {probe} lies outside libjvm.so"))?,
                    operands: usdt::operands(note.arguments, symbol)
                        .with_context(|| format!("cannot read the arguments of the probe {probe}"))?,
                })
            };
            usdt::notes(section.data()?)?
                .into_iter()
                .filter_map(|note| {
                    probes.iter().find(|&&probe| probe == note.name).map(|&probe| site(note, probe))
                })
                .collect()
        })
    }
}
