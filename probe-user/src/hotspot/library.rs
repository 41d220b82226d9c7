//! The JVM's `libjvm.so`: its symbols and its USDT probe sites.

use super::usdt::{self, Note};
use anyhow::{Context, Result, bail};
use object::{
    Endianness, Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache,
    elf::Sym64,
    read::elf::{ElfFile64, Sym},
};
use probe_common::{events::Event, operand::Site as Operands};
use std::{ffi::CStr, fs::File, os::fd::AsRawFd};

/// Real tables of notes have some 50 KB.
const MAX_NOTES: u64 = 4 << 20;
/// And tables of symbols or their names some 4 MB.
const MAX_SYMBOLS: u64 = 64 << 20;

type Elf<'a> = ElfFile64<'a, Endianness, &'a ReadCache<&'a File>>;

pub struct Library {
    file: File,
    base: u64,
}

/// One of the places where a probe fires.
#[derive(Clone)]
pub struct Site {
    pub event: Event,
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

    /// The symbols whose name starts as `is_wanted`, with their addresses. `None` if the library is stripped.
    pub fn symbols(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Option<Vec<(String, u64)>> {
        // The library would read each name with a system call of its own.
        let scan = |elf: &Elf<'_>, bias: u64| {
            let table =
                |name| elf.section_by_name(name).filter(|table| table.size() < MAX_SYMBOLS)?.data().ok();
            let (symbols, names) = (table(".symtab")?, table(".strtab")?);
            let symbols = object::pod::slice_from_all_bytes::<Sym64<Endianness>>(symbols).ok()?;
            let wanted = symbols.iter().filter_map(|symbol| {
                let name =
                    names.get(symbol.st_name(elf.endian()) as usize..).filter(|name| is_wanted(name))?;
                let name = CStr::from_bytes_until_nul(&name[..name.len().min(256)]).ok()?.to_str().ok()?;
                Some((name.to_owned(), bias.wrapping_add(symbol.st_value(elf.endian()))))
            });
            Some(wanted.take(10_000).collect())
        };
        self.with_elf(|elf, bias| Ok(scan(elf, bias))).ok()?
    }

    /// `None` if the library is stripped.
    pub fn defines(&self, symbol: &str) -> Option<bool> {
        let found = self.symbols(|name| name.starts_with(symbol.as_bytes()))?;
        Some(found.iter().any(|(name, _)| name == symbol))
    }

    /// The start of a function. `arguments` says where it has those of the event.
    pub fn function_site(&self, event: Event, address: u64, arguments: &str) -> Result<Site> {
        let file_offset = self.with_elf(|elf, bias| file_offset(elf, address.wrapping_sub(bias)))?;
        Ok(Site { event, address, file_offset, operands: usdt::operands(arguments, |_| None)? })
    }

    /// Every site of these probes. Empty for a JDK that was built without them.
    pub fn sites(&self, probes: &[(&str, Event)]) -> Result<Vec<Site>> {
        self.with_elf(|elf, bias| {
            let Some(section) = elf.section_by_name(".note.stapsdt") else { return Ok(Vec::new()) };
            if section.size() > MAX_NOTES {
                bail!("libjvm.so has {} bytes of USDT notes, which is not plausible", section.size());
            }
            let anchor = elf.section_by_name(".stapsdt.base").map(|section| section.address());
            let symbol = |name: &str| Some(bias.wrapping_add(elf.symbol_by_name(name)?.address()));
            let site = |note: Note<'_>, (probe, event)| {
                let address = note.address(anchor);
                anyhow::Ok(Site {
                    event,
                    address: bias.wrapping_add(address),
                    file_offset: file_offset(elf, address)?,
                    operands: usdt::operands(note.arguments, symbol)
                        .with_context(|| format!("cannot read the arguments of the probe {probe}"))?,
                })
            };
            usdt::notes(section.data()?)?
                .into_iter()
                .filter_map(|note| {
                    probes.iter().find(|(probe, _)| *probe == note.name).map(|&probe| site(note, probe))
                })
                .collect()
        })
    }
}

fn file_offset(elf: &Elf<'_>, address: u64) -> Result<u64> {
    let offset = elf.segments().find_map(|segment| {
        let inside = address.checked_sub(segment.address()).filter(|&inside| inside < segment.size())?;
        segment.file_range().0.checked_add(inside)
    });
    offset.context("a probe lies outside libjvm.so")
}
