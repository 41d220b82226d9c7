//! Whether the JVM's C library can serve the helper. A second libc in one process would crash it.

use super::{Mapping, Target};
use anyhow::{Context, Result, bail, ensure};
use object::{Endianness, ReadCache, ReadRef, read::elf::ElfFile64};

pub fn check(target: &Target, mappings: &[Mapping], helper: &[u8]) -> Result<()> {
    let name = |mapping: &Mapping| mapping.path.rsplit('/').next().unwrap_or_default().to_owned();
    ensure!(
        !mappings.iter().any(|mapping| name(mapping).starts_with("ld-musl")),
        "the JVM uses musl, and the helper needs glibc"
    );
    let is_glibc =
        |mapping: &&Mapping| ["libc.so.6", "libc-2."].iter().any(|start| name(mapping).starts_with(start));
    let glibc =
        mappings.iter().find(is_glibc).context("the JVM does not use glibc, which the helper needs")?;
    let defined = defined_versions(&ReadCache::new(target.open_mapped(glibc)?))
        .context("cannot read the JVM's glibc")?;
    compare(&needed_versions(helper)?, &defined)
}

fn compare(needed: &[String], defined: &[String]) -> Result<()> {
    let numbers = |version: &&String| version.split(['_', '.']).flat_map(str::parse).collect::<Vec<u32>>();
    if let Some(missing) = needed.iter().filter(|version| !defined.contains(version)).max_by_key(numbers) {
        bail!(
            "the JVM's glibc is too old for this build of the helper, which needs {missing}; build jvmprobe on an older system"
        );
    }
    Ok(())
}

fn needed_versions(library: &[u8]) -> Result<Vec<String>> {
    let elf = ElfFile64::<Endianness>::parse(library)?;
    let (endian, sections, mut names) = (elf.endian(), elf.elf_section_table(), Vec::new());
    let Some((mut needs, strings)) = sections.gnu_verneed(endian, library)? else { return Ok(names) };
    let strings = sections.strings(endian, library, strings)?;
    while let Some((need, mut versions)) = needs.next()? {
        let is_of_libc = need.file(endian, strings)? == b"libc.so.6";
        while let Some(version) = versions.next()?.filter(|_| is_of_libc) {
            names.push(String::from_utf8_lossy(version.name(endian, strings)?).into_owned());
        }
    }
    Ok(names)
}

fn defined_versions<'a>(library: impl ReadRef<'a>) -> Result<Vec<String>> {
    /// glibc has about 40.
    const MAX_VERSIONS: usize = 1000;
    let elf = ElfFile64::<Endianness, _>::parse(library)?;
    let (endian, sections, mut names) = (elf.endian(), elf.elf_section_table(), Vec::new());
    let Some((definitions, strings)) = sections.gnu_verdef(endian, library)? else { return Ok(names) };
    let strings = sections.strings(endian, library, strings)?;
    for definition in definitions.take(MAX_VERSIONS) {
        if let Some(version) = definition?.1.next()? {
            names.push(String::from_utf8_lossy(version.name(endian, strings)?).into_owned());
        }
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_glibc_is_refused() {
        let us = Target::open(std::process::id()).unwrap();
        let (mappings, helper) = (us.mappings().unwrap(), crate::capture::HELPER_LIBRARY);
        check(&us, &mappings, helper).unwrap();

        // Every x86-64 glibc has the first version.
        let (needed, first) = (needed_versions(helper).unwrap(), "GLIBC_2.2.5".to_owned());
        assert!(needed.contains(&first) && compare(&needed, &[first]).is_err());
        let versions = ["GLIBC_2.9", "GLIBC_2.34", "GLIBC_2.17"].map(String::from);
        assert!(compare(&versions, &versions[2..]).unwrap_err().to_string().contains("needs GLIBC_2.34"));
    }
}
