//! Names addresses in the JVM's libraries and in the kernel.

use crate::{
    model::{Kind, Method},
    target::{Mapping, Target},
};
use blazesym::{
    MaybeDefault,
    symbolize::{
        Input, Symbolizer,
        source::{Elf, Kernel, Source},
    },
};
use rustc_hash::FxHashMap;
use std::{
    fs::File,
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

/// An address in no known library makes us read the memory map again, but no more often than this.
const MAP_AGE: Duration = Duration::from_secs(1);
const MAX_LIBRARIES: usize = 512;
const UNKNOWN: &str = "[unknown]";

pub struct Natives {
    symbolizer: Symbolizer,
    mappings: Vec<Mapping>,
    read_at: Option<Instant>,
    /// Kept open, since the symbolizer knows each by its descriptor's path.
    files: FxHashMap<String, Option<File>>,
}

impl Natives {
    pub fn new() -> Self {
        let symbolizer = Symbolizer::builder()
            .enable_auto_reload(false)
            .enable_code_info(false)
            .enable_inlined_fns(false)
            .build();
        Self { symbolizer, mappings: Vec::new(), read_at: None, files: FxHashMap::default() }
    }

    pub fn in_kernel(&self, address: u64) -> Method {
        let kernel = Kernel {
            vmlinux: MaybeDefault::None,
            kaslr_offset: Some(0),
            debug_syms: false,
            ..Kernel::default()
        };
        self.method(Kind::Kernel, "kernel", Some((Source::Kernel(kernel), Input::AbsAddr(address))))
    }

    /// `None` for an address that is not code: a library without frame pointers leads to such.
    pub fn in_library(&mut self, target: &Target, address: u64) -> Option<Method> {
        if self.mapping(address).is_none() && self.read_at.is_none_or(|time| time.elapsed() > MAP_AGE) {
            self.read_at = Some(Instant::now());
            // Once the JVM has exited, the last map is the best there is.
            if let Some(mappings) = target.mappings().ok().filter(|mappings| !mappings.is_empty()) {
                self.mappings = mappings.into_iter().filter(|mapping| mapping.is_code).collect();
            }
        }
        let mapping = &self.mappings[self.mapping(address)?];
        if !self.files.contains_key(&mapping.path) && self.files.len() < MAX_LIBRARIES {
            self.files.insert(mapping.path.clone(), target.open_mapped(mapping).ok());
        }
        let source = self.files.get(&mapping.path).and_then(Option::as_ref).map(|file| {
            let elf = Elf { debug_syms: false, ..Elf::new(format!("/proc/self/fd/{}", file.as_raw_fd())) };
            (Source::Elf(elf), Input::FileOffset(address - mapping.addresses.start + mapping.file_offset))
        });
        Some(self.method(Kind::Native, mapping.path.rsplit('/').next().unwrap_or_default(), source))
    }

    fn mapping(&self, address: u64) -> Option<usize> {
        let index = self.mappings.partition_point(|mapping| mapping.addresses.end <= address);
        self.mappings.get(index).filter(|mapping| mapping.addresses.contains(&address)).map(|_| index)
    }

    fn method(&self, kind: Kind, library: &str, place: Option<(Source<'_>, Input<u64>)>) -> Method {
        let symbol = place
            .and_then(|(source, input)| self.symbolizer.symbolize_single(&source, input).ok()?.into_sym());
        let name = symbol.as_ref().map_or(UNKNOWN, |symbol| without_parameters(&symbol.name));
        Method { kind, class: library.into(), name: name.into(), ..Method::default() }
    }
}

/// `Threads::add(JavaThread*, bool) [clone .cold]` is `Threads::add`.
fn without_parameters(symbol: &str) -> &str {
    let Some(last) = symbol.rfind(')') else { return symbol };
    let mut depth = 0;
    let opens_the_list = |letter: char| {
        depth += i32::from(letter == ')') - i32::from(letter == '(');
        depth == 0
    };
    symbol[..=last].rfind(opens_the_list).filter(|&start| start > 0).map_or(symbol, |start| &symbol[..start])
}

#[cfg(test)]
mod tests {
    #[test]
    fn parameters_are_left_out() {
        for (symbol, name) in [
            ("write", "write"),
            ("Threads::add(JavaThread*, bool) [clone .cold]", "Threads::add"),
            ("Closure::operator()(void (*)(int)) const", "Closure::operator()"),
            ("(anonymous namespace)::work(int)", "(anonymous namespace)::work"),
        ] {
            assert_eq!(super::without_parameters(symbol), name);
        }
    }
}
