//! The kernel's array maps, as slices.

use anyhow::{Context, Result, bail};
use aya::{
    Ebpf,
    maps::{Map, MapData},
};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::{
    ops::Deref,
    os::fd::{AsFd, BorrowedFd},
    ptr::null_mut,
};

pub fn take(ebpf: &mut Ebpf, name: &str) -> Result<Map> {
    ebpf.take_map(name).with_context(|| format!("no map {name}"))
}

/// An array map in our address space. `T` is made of words that may change under us, and hold anything.
pub struct Mapped<T> {
    map: MapData,
    start: *mut T,
    length: usize,
}

impl<T> Mapped<T> {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.map.fd().as_fd()
    }

    pub fn new(ebpf: &mut Ebpf, name: &str) -> Result<Self> {
        let Map::Array(map) = take(ebpf, name)? else { bail!("{name} is not an array") };
        let length = map.info()?.max_entries() as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start =
            unsafe { mmap(null_mut(), length * size_of::<T>(), access, MapFlags::SHARED, map.fd(), 0) }?;
        Ok(Self { map, start: start.cast(), length })
    }
}

impl<T> Deref for Mapped<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is this long, is page-aligned, and lives until the drop.
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: no borrow of the mapping outlives `self`.
        let _ = unsafe { munmap(self.start.cast(), self.length * size_of::<T>()) };
    }
}
