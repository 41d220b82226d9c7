//! USDT notes and their argument specifications.
//!
//! <https://sourceware.org/systemtap/wiki/UserSpaceProbeImplementation>

use anyhow::{Context, Result, bail, ensure};
use object::{Endianness, elf::FileHeader64, read::elf::NoteIterator};
use probe_common::operand::{Operand, Site};
use zerocopy::FromBytes;

const NT_STAPSDT: u32 = 3;

/// The 64, 32, 16 and 8-bit names of the first eight registers, in the order of their encoding.
const CLASSIC_REGISTERS: [[&str; 4]; 8] = [
    ["rax", "eax", "ax", "al"],
    ["rcx", "ecx", "cx", "cl"],
    ["rdx", "edx", "dx", "dl"],
    ["rbx", "ebx", "bx", "bl"],
    ["rsp", "esp", "sp", "spl"],
    ["rbp", "ebp", "bp", "bpl"],
    ["rsi", "esi", "si", "sil"],
    ["rdi", "edi", "di", "dil"],
];
const HIGH_BYTES: [&str; 4] = ["ah", "ch", "dh", "bh"];

#[derive(Clone, Copy)]
pub struct Note<'a> {
    pub name: &'a str,
    pub arguments: &'a str,
    location: u64,
    anchor: u64,
}

impl Note<'_> {
    /// `anchor` is the address of `.stapsdt.base`, which has moved if the file was prelinked.
    pub fn address(&self, anchor: Option<u64>) -> u64 {
        self.location.wrapping_add(anchor.map_or(0, |anchor| anchor.wrapping_sub(self.anchor)))
    }
}

pub fn notes(section: &[u8]) -> Result<Vec<Note<'_>>> {
    let mut notes = Vec::new();
    for note in NoteIterator::<FileHeader64<Endianness>>::new(Endianness::Little, 4, section)? {
        let note = note?;
        if note.name() != b"stapsdt" || note.n_type(Endianness::Little) != NT_STAPSDT {
            continue;
        }
        let ([location, anchor, _semaphore], text) =
            <[u64; 3]>::read_from_prefix(note.desc()).ok().context("a USDT note is cut short")?;
        let mut fields = str::from_utf8(text)?.split('\0').skip(1);
        let (name, arguments) = fields.next().zip(fields.next()).context("a USDT note has no name")?;
        notes.push(Note { name, arguments, location, anchor });
    }
    Ok(notes)
}

/// Decodes a list such as `-4@%eax 8@16(%rbx)`. Arguments beyond those that a [`Site`] holds are ignored.
pub fn operands(list: &str, symbol: impl Fn(&str) -> Option<u64>) -> Result<Site> {
    let mut site = Site::default();
    for (slot, text) in site.iter_mut().zip(list.replace(", ", ",").split_whitespace()) {
        *slot = operand(text, &symbol).with_context(|| format!("in {text:?}"))?;
    }
    Ok(site)
}

fn operand(text: &str, symbol: &impl Fn(&str) -> Option<u64>) -> Result<Operand> {
    let (size, place) = text.split_once('@').unwrap_or(("8", text));
    let size: i8 = size.trim_end_matches('f').parse()?;
    ensure!(matches!(size.unsigned_abs(), 1 | 2 | 4 | 8), "no value has {size} bytes");
    let mut operand = Operand { size: size.unsigned_abs(), signed: (size < 0).into(), ..Operand::default() };

    if let Some(constant) = place.strip_prefix('$') {
        operand.displacement = sum(constant, symbol)?;
    } else if place.starts_with('%') {
        (operand.base, operand.shift) = register(place)?;
        operand.base_scale = 1;
    } else {
        let (displacement, registers) = place.split_once('(').unwrap_or((place, ")"));
        operand.indirect = 1;
        operand.displacement = sum(displacement, symbol)?;
        let mut parts = registers.strip_suffix(')').context("a bracket is not closed")?.split(',');
        match parts.next().unwrap_or_default() {
            // The assembler makes `symbol(%rip)` mean the symbol's own address.
            "%rip" => {
                ensure!(displacement.contains(char::is_alphabetic), "an offset from %rip has no meaning here")
            }
            "" => {}
            base => (operand.base, operand.base_scale) = (register(base)?.0, 1),
        }
        if let Some(index) = parts.next() {
            (operand.index, operand.index_scale) = (register(index)?.0, parts.next().unwrap_or("1").parse()?);
        }
    }
    Ok(operand)
}

/// The register's number, and how far up in it the value lies.
fn register(text: &str) -> Result<(u8, u8)> {
    let name = text.strip_prefix('%').unwrap_or_default();
    if let Some(number) = CLASSIC_REGISTERS.iter().position(|names| names.contains(&name)) {
        return Ok((number as u8, 0));
    }
    if let Some(number) = HIGH_BYTES.iter().position(|&high| high == name) {
        return Ok((number as u8, 8));
    }
    match name.strip_prefix('r').map(|number| number.trim_end_matches(['d', 'w', 'b', 'l']).parse()) {
        Some(Ok(number @ 8..16)) => Ok((number, 0)),
        _ => bail!("{text} is not a general register"),
    }
}

/// Adds up numbers and symbols, as in `8+table` or `-0x10`.
fn sum(text: &str, symbol: &impl Fn(&str) -> Option<u64>) -> Result<i64> {
    let terms = text.replace('-', "+-");
    terms.split('+').filter(|term| !term.is_empty()).try_fold(0i64, |total, term| {
        let magnitude = term.trim_start_matches('-');
        let value = match magnitude.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => magnitude.parse().ok().or_else(|| symbol(magnitude)),
        };
        let value = value.with_context(|| format!("{magnitude:?} is neither a number nor a symbol"))? as i64;
        Ok(if term.starts_with('-') { total.wrapping_sub(value) } else { total.wrapping_add(value) })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Register n holds 0x8080_8080_8080_8080 + 0x101 * n; each address holds itself plus one.
    fn value(text: &str) -> Result<u64> {
        let registers = std::array::from_fn(|n| 0x8080_8080_8080_8080 + 0x101 * n as u64);
        let site = operands(text, |name| (name == "table").then_some(0x5000))?;
        Ok(site[0].evaluate(&registers, |address, _| Some(address + 1)).unwrap())
    }

    #[test]
    fn every_operand_form() {
        for (text, expected) in [
            ("8@%rax", 0x8080_8080_8080_8080),
            ("%rdi", 0x8080_8080_8080_8787),
            ("4@%r9d", 0x8080_8989),
            ("-4@%ecx", 0xffff_ffff_8080_8181),
            ("2@%r15w", 0x8f8f),
            ("1@%sil", 0x86),
            ("-1@%bh", 0xffff_ffff_ffff_ff83),
            ("1@$0", 0),
            ("-4@$-1", u64::MAX),
            ("4@$0x10", 16),
            ("8@$table", 0x5000),
            ("8@(%rax)", 0x8080_8080_8080_8081),
            ("2@-144(%rbp)", 0x8585 - 144 + 1),
            ("2@8(%rax,%rcx,2)", (0x8080 + 2 * 0x8181 + 9) & 0xffff),
            ("2@(%rax, %rcx)", (0x8080 + 0x8181 + 1) & 0xffff),
            ("2@4(,%rdx,8)", (8 * 0x8282 + 5) & 0xffff),
            ("8@table(%rip)", 0x5001),
            ("8@16+table(%rip)", 0x5011),
            ("8@table-8(%rip)", 0x4ff9),
            ("4f@4096", 4097),
        ] {
            assert_eq!(value(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn what_cannot_be_read_is_refused() {
        for text in ["8f@%xmm0", "3@%eax", "8@missing(%rip)", "8@16(%rip)", "8@8(%rax", "8@%r16", "8@%fs:8"] {
            assert!(value(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_text_panics(text in r"[-+0-9a-z@$%(), ]{0,24}") {
            if let Ok(site) = operands(&text, |_| None) {
                prop_assert!(site.iter().all(|operand| operand.base < 16 && operand.index < 16));
            }
        }

        #[test]
        fn notes_come_back_or_fail_cleanly(name in "[a-z_]{1,20}", location: u64, cut in 0..80usize) {
            let description = [&location.to_le_bytes()[..], &[0; 16], b"hotspot\0", name.as_bytes(), b"\08@%rax\0"].concat();
            let header = [8, description.len() as u32, NT_STAPSDT].map(u32::to_le_bytes).concat();
            let section = [&header[..], b"stapsdt\0", &description].concat();
            let note = notes(&section).unwrap()[0];
            prop_assert_eq!((note.name, note.arguments, note.address(Some(16))), (&*name, "8@%rax", location.wrapping_add(16)));
            if (1..section.len()).contains(&cut) {
                prop_assert!(notes(&section[..cut]).is_err());
            }
        }
    }
}
