//! Histograms of the times of calls, for all methods in one table that any thread may add to.

use crate::{Shared, tree::Key, walk::mix};
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

const COMMON_CELLS: u32 = 1 << 19;
/// Once a common cell has counted this many calls, threads count in lanes of their own, as far as there is room.
const BUSY: u64 = 1 << 14;
const LANES: u32 = 64;
const LANE_CELLS: u32 = 1 << 17;
pub const CELLS: u32 = COMMON_CELLS + LANE_CELLS;
/// Each doubling has 32 buckets, so the middle of a bucket is within 1.6% of all in it.
const PRECISION: u32 = 5;
const CHOICES: u32 = 16;

/// Which clocks a cell counts for. Most calls never leave the CPU, and need one cell for both.
pub const WALL: u64 = 1;
pub const CPU: u64 = 2;

/// Cell 0 counts the calls that found no room.
#[derive(Default)]
#[repr(C)]
pub struct Cell {
    /// Method, lane, bucket and clocks; 0 in a free cell.
    id: AtomicU64,
    pub count: AtomicU64,
    pub max_ns: Shared<u64>,
}

#[inline(always)]
fn bucket(ns: u64) -> u64 {
    let shift = (ns | 1 << PRECISION).ilog2().wrapping_sub(PRECISION);
    u64::from(shift << PRECISION).wrapping_add(ns.wrapping_shr(shift))
}

fn middle(bucket: u64) -> u64 {
    let shift = (bucket >> PRECISION).saturating_sub(1);
    let lowest = (bucket - (shift << PRECISION)).wrapping_shl(shift as u32);
    lowest.wrapping_add(1u64.wrapping_shl(shift as u32) / 2)
}

impl Cell {
    /// Its method, its clocks and the middle of its bucket; `None` if it is free.
    pub fn meaning(&self) -> Option<(Key, u64, u64)> {
        let id = self.id.load(SeqCst);
        (id != 0).then(|| ((id >> 32) as Key, id & 3, middle(u64::from(id as u16) >> 2)))
    }
}

/// `thread` is any number that tells the caller from other threads, if calls come fast enough for that to matter.
#[inline(always)]
pub fn record<'a>(
    cell: impl Fn(u32) -> Option<&'a Cell>,
    thread: Option<u32>,
    method: Key,
    wall_ns: u64,
    off_cpu_ns: u64,
) {
    add(&cell, thread, method, if off_cpu_ns == 0 { WALL | CPU } else { WALL }, wall_ns);
    if off_cpu_ns != 0 {
        add(&cell, thread, method, CPU, wall_ns.saturating_sub(off_cpu_ns));
    }
}

#[inline(always)]
fn add<'a>(cell: &impl Fn(u32) -> Option<&'a Cell>, thread: Option<u32>, method: Key, clocks: u64, ns: u64) {
    let id = u64::from(method as u32) << 32 | bucket(ns) << 2 | clocks;
    let common = claim(id, |choice| cell((choice % COMMON_CELLS).max(1)));
    let own = thread.filter(|_| common.is_some_and(|common| common.count.load(SeqCst) >= BUSY)).and_then(
        |thread| {
            claim(id | u64::from(thread % LANES) << 16, |choice| cell(COMMON_CELLS + choice % LANE_CELLS))
        },
    );
    if let Some(cell) = own.or(common).or_else(|| cell(0)) {
        // Two threads may race here, but both values are in the same bucket.
        if ns > cell.max_ns.get() {
            cell.max_ns.set(ns);
        }
        cell.count.fetch_add(1, SeqCst);
    }
}

#[inline(always)]
fn claim<'a>(id: u64, cell: impl Fn(u32) -> Option<&'a Cell>) -> Option<&'a Cell> {
    let is_ours = |cell: &&Cell| {
        // SAFETY: an aligned word that is live for as long as the cell; see `Shared` for why it is volatile.
        match unsafe { cell.id.as_ptr().read_volatile() } {
            0 => cell.id.compare_exchange(0, id, SeqCst, SeqCst).err().is_none_or(|found| found == id),
            found => found == id,
        }
    };
    let first = mix(0, id) as u32;
    (0..CHOICES).find_map(|choice| cell(first.wrapping_add(choice)).filter(is_ours))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn lanes_add_up_to_the_calls_of_all_threads() {
        let cells: Vec<_> = (0..CELLS).map(|_| Cell::default()).collect();
        (0..100_000).for_each(|call| record(|index| cells.get(index as usize), Some(call % 4), 7, 40, 0));
        let used: Vec<_> = cells.iter().filter(|cell| cell.meaning().is_some()).collect();
        assert!(used.len() == 5 && used.iter().all(|cell| cell.meaning() == Some((7, WALL | CPU, 40))));
        assert_eq!(used.iter().map(|cell| cell.count.load(SeqCst)).sum::<u64>(), 100_000);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn a_bucket_is_close_to_all_in_it(ns: u64, shift in 1..64) {
            let ns = ns >> shift;
            prop_assert!(middle(bucket(ns)).abs_diff(ns) <= ns / 64);
            prop_assert!(bucket(ns) <= bucket(ns + 1));
        }
    }
}
