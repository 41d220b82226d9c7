//! Where the kernel's maps appear in the JVM.
//!
//! A woven frame may still be running long after its run, so this address range is never unmapped:
//! between runs, private zero pages stand in for the maps. Such a frame writes only to its thread's slot,
//! and each run has its slots in a different window, where frames of earlier runs cannot disturb it.

use crate::lock;
use anyhow::{Context, Result, bail, ensure};
use probe_common::{
    Shared,
    histogram::{CELLS, Cell},
    mapped::Trees,
    protocol::{Extras, Layout},
    slots::{SLOTS, Slot},
    tree::{Arena, Detail, MAX_CAPACITY, Node, NodeId},
};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use std::{
    ops::Range,
    os::fd::OwnedFd,
    slice,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst},
    },
};

const DETAILS: usize = MAX_CAPACITY as usize * size_of::<Node>();
const WINDOWS: usize = DETAILS + MAX_CAPACITY as usize * size_of::<Detail>();
const WINDOW_SIZE: u32 = SLOTS * size_of::<Slot>() as u32;
/// Window 0 takes the writes of calls that are not counted.
const WINDOW_COUNT: u32 = 64;
const HISTOGRAMS: usize = WINDOWS + (WINDOW_COUNT * WINDOW_SIZE) as usize;
const CALLS: usize = HISTOGRAMS + CELLS as usize * size_of::<Cell>();
const SIZE: usize = CALLS + MAX_CAPACITY as usize * size_of::<Call>();
/// Below 2 GiB, the JIT folds the base address into each instruction.
const LOW_ADDRESS: usize = 1 << 30;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

static BASE: AtomicUsize = AtomicUsize::new(0);
static WINDOW: AtomicU32 = AtomicU32::new(0);
/// 0 between runs.
static CAPACITY: AtomicU32 = AtomicU32::new(0);
static HAS_EXTRAS: AtomicBool = AtomicBool::new(false);
static MAPPED: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

/// What woven code keeps while a call lasts: which slot to reset, and to which node.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Token(pub i64);

/// A node holds one call at a time, so what is known of that call is kept by its node.
#[repr(C)]
pub struct Call {
    pub token: Shared<i64>,
    pub began: Shared<u64>,
    pub off_cpu_ns: Shared<u64>,
    pub object: Shared<u32>,
}

/// `None` unless a run has extras. A flat node may hold several calls.
#[inline]
pub fn call(trees: &Trees<'_>, node: NodeId) -> Option<&'static Call> {
    let is_there = HAS_EXTRAS.load(SeqCst)
        && node != NodeId::NONE
        && node.index() < trees.capacity()
        && !trees.is_flat(node);
    // SAFETY: the flag is set once the range is writable, which it stays for ever. Any bytes are valid.
    is_there.then(|| unsafe { &*((BASE.load(SeqCst) + CALLS) as *const Call).add(node.index() as usize) })
}

#[inline]
pub fn histograms() -> &'static [Cell] {
    match HAS_EXTRAS.load(SeqCst) {
        // SAFETY: as above.
        true => unsafe {
            slice::from_raw_parts((BASE.load(SeqCst) + HISTOGRAMS) as *const Cell, CELLS as usize)
        },
        false => &[],
    }
}

impl Token {
    pub const UNCOUNTED: Self = Self(0);

    pub fn new(slot: u32, parent: NodeId) -> Self {
        Self(i64::from(window() + slot * size_of::<Slot>() as u32) << 32 | i64::from(parent.0))
    }

    /// `None` for a token of another run.
    pub fn open(self, trees: &Trees<'static>) -> Option<(&'static Slot, NodeId)> {
        let offset = ((self.0 >> 32) as u32).checked_sub(window())?;
        Some((trees.slots.get(offset as usize / size_of::<Slot>())?, NodeId(self.0 as u32)))
    }
}

/// The offset of this run's slots from the first window.
pub fn window() -> u32 {
    WINDOW.load(SeqCst) * WINDOW_SIZE
}

/// The trees, if a run is counting.
pub fn trees() -> Option<Trees<'static>> {
    let capacity = CAPACITY.load(SeqCst) as usize;
    let base = BASE.load(SeqCst);
    // SAFETY: a capacity is published once its ranges are writable, and they stay so for ever. Any bytes
    // are valid for these types.
    (capacity != 0).then(|| unsafe {
        Trees {
            nodes: slice::from_raw_parts(base as *const Node, capacity),
            details: slice::from_raw_parts((base + DETAILS) as *const Detail, capacity),
            slots: slice::from_raw_parts((base + WINDOWS + window() as usize) as *const Slot, SLOTS as usize),
        }
    })
}

pub fn is_counting() -> bool {
    trees().as_ref().and_then(Arena::header).is_some_and(|header| header.live.get() != 0)
}

pub fn map(capacity: u32, extras: Extras, maps: &[OwnedFd]) -> Result<Layout> {
    let [nodes, details, slots, histograms] = maps else { bail!("expected four maps") };
    ensure!(capacity <= MAX_CAPACITY, "too many nodes");
    let base = reserve()?;
    WINDOW.store(WINDOW.load(SeqCst) % (WINDOW_COUNT - 1) + 1, SeqCst);
    if extras.latency || extras.objects {
        zero(base + HISTOGRAMS..base + SIZE)?;
        lock(&MAPPED).push(base + HISTOGRAMS..base + SIZE);
    }
    let histograms = extras.latency.then_some((histograms, HISTOGRAMS, CALLS - HISTOGRAMS));
    for (map, offset, size) in [
        (nodes, 0, capacity as usize * size_of::<Node>()),
        (details, DETAILS, capacity as usize * size_of::<Detail>()),
        (slots, WINDOWS + window() as usize, WINDOW_SIZE as usize),
    ]
    .into_iter()
    .chain(histograms)
    {
        lock(&MAPPED).push(base + offset..base + offset + size);
        // SAFETY: replaces part of the helper's own reservation.
        unsafe {
            mmap((base + offset) as *mut _, size, READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, map, 0)
        }
        .context("cannot map the call trees into the JVM")?;
    }
    HAS_EXTRAS.store(extras.latency || extras.objects, SeqCst);
    crate::latency::begin(extras.latency);
    crate::objects::begin(extras.objects)?;
    CAPACITY.store(capacity, SeqCst);
    let outermost_call = crate::callers::begin();
    Ok(Layout {
        nodes: base as u64,
        windows: (base + WINDOWS) as u64,
        outermost_call,
        mount: crate::threads::mount as *const () as u64,
    })
}

/// Takes the maps out of the JVM. Woven code then finds no nodes, and counts nothing.
pub fn freeze() -> Result<()> {
    CAPACITY.store(0, SeqCst);
    lock(&MAPPED).drain(..).try_for_each(zero)
}

fn reserve() -> Result<usize> {
    if BASE.load(SeqCst) == 0 {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: without `FIXED` the address is only a hint, so nothing is replaced.
        let base = unsafe { mmap_anonymous(LOW_ADDRESS as *mut _, SIZE, ProtFlags::empty(), flags) }
            .context("cannot reserve address space in the JVM")? as usize;
        zero(base + WINDOWS..base + WINDOWS + size_of::<Slot>())?;
        BASE.store(base, SeqCst);
    }
    Ok(BASE.load(SeqCst))
}

fn zero(range: Range<usize>) -> Result<()> {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
    // SAFETY: replaces part of the helper's own reservation, atomically, with memory that is as accessible.
    unsafe { mmap_anonymous(range.start as *mut _, range.len(), READ_WRITE, flags) }?;
    Ok(())
}
