//! Reads the target's memory without stopping it. Anything read may be stale, torn or hostile.

use probe_common::walk::{self, Memory as _};
use rustc_hash::FxHashMap;
use std::{cell::RefCell, fs::File, os::unix::fs::FileExt};
use zerocopy::{FromBytes, IntoBytes};

const PAGE: usize = 4096;
const MAX_CACHED_PAGES: usize = 1024;
/// The most that one length found in the target can make us allocate.
const MAX_READ: usize = 4 << 20;

pub struct Memory {
    file: File,
    /// HotSpot's structures are read a field at a time, and lie close together.
    pages: RefCell<FxHashMap<u64, Box<[u8; PAGE]>>>,
}

impl Memory {
    pub fn new(file: File) -> Self {
        Self { file, pages: RefCell::default() }
    }

    /// Makes later reads see the memory as it is now.
    pub fn refresh(&self) {
        self.pages.borrow_mut().clear();
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        walk::Memory::read(self, address)
    }

    /// `None` also for a null pointer.
    pub fn pointer(&self, address: u64) -> Option<u64> {
        self.read(address).filter(|&pointer| pointer != 0)
    }

    /// The words of an array, as far as they can be read.
    pub fn pointers(&self, array: u64, count: u64) -> impl Iterator<Item = u64> {
        (0..count).map_while(move |index| self.read(array.wrapping_add(index * 8)))
    }

    /// A view that reads the memory as it is at each moment.
    pub fn uncached(&self) -> impl walk::Memory {
        Uncached(&self.file)
    }

    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; Some(length).filter(|&length| length <= MAX_READ)?];
        self.fill(address, &mut bytes).map(|()| bytes)
    }

    /// The C string that `address` points to, up to a page long.
    pub fn string_at(&self, address: u64) -> Option<String> {
        self.c_string(self.pointer(address)?)
    }

    pub fn c_string(&self, mut address: u64) -> Option<String> {
        let mut bytes = Vec::new();
        while bytes.len() < PAGE {
            let chunk = self.bytes(address, 64 - address as usize % 64)?;
            let end = chunk.iter().position(|&byte| byte == 0);
            bytes.extend(&chunk[..end.unwrap_or(chunk.len())]);
            if end.is_some() {
                return Some(String::from_utf8_lossy(&bytes).into_owned());
            }
            address += chunk.len() as u64;
        }
        None
    }
}

impl walk::Memory for Memory {
    fn fill(&self, mut address: u64, mut buffer: &mut [u8]) -> Option<()> {
        if buffer.len() > PAGE {
            return self.file.read_exact_at(buffer, address).ok();
        }
        let mut pages = self.pages.borrow_mut();
        while !buffer.is_empty() {
            let offset = address as usize % PAGE;
            let start = address - offset as u64;
            if !pages.contains_key(&start) {
                let mut page = Box::new([0; PAGE]);
                self.file.read_exact_at(&mut *page, start).ok()?;
                if pages.len() == MAX_CACHED_PAGES {
                    pages.clear();
                }
                pages.insert(start, page);
            }
            let part = buffer.split_off_mut(..buffer.len().min(PAGE - offset))?;
            part.copy_from_slice(&pages[&start][offset..offset + part.len()]);
            address += part.len() as u64;
        }
        Some(())
    }
}

struct Uncached<'a>(&'a File);

impl walk::Memory for Uncached<'_> {
    fn fill(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        self.0.read_exact_at(bytes, address).ok()
    }
}
