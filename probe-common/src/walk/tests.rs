//! The loader's tests walk the memory of real JVMs. These feed the walker what no JVM would.

use super::{generated::NMETHOD, *};
use crate::testing::seeded;
use proptest::prelude::*;
use zerocopy::FromZeros;

const CODE: u64 = 0x10_000;
const STACK: u64 = 0x20_000;

/// Each word is one of the values that keep a walk going, chosen by its address.
struct Noise(u64);

impl Memory for Noise {
    fn fill(&self, address: u64, all: &mut [u8]) -> Option<()> {
        for (bytes, address) in all.chunks_mut(8).zip((0..).map(|word| address.wrapping_add(8 * word))) {
            let random = mix(mix(self.0, address), 0);
            let near = (random >> 8) % 256 * 8;
            let word = [
                0,
                0,
                2,
                NMETHOD,
                CODE + near,
                CODE + near,
                STACK + near,
                address.wrapping_add(near),
                random,
            ];
            bytes.copy_from_slice(&word[random as usize % 9].to_le_bytes()[..bytes.len()]);
        }
        (!mix(self.0, address).is_multiple_of(10)).then_some(())
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..seeded() })]

    #[test]
    fn a_walk_through_noise_stays_in_bounds(seed: u64, pc in 0..2 * CODE, fp in STACK..STACK + 512) {
        let heap = CodeHeap { start: CODE, end: CODE + 4096, segment_map: 0x500 };
        let layout = Layout { heaps: [heap; MAX_HEAPS], interpreter_start: CODE, interpreter_end: CODE + 512, ..Layout::default() };
        let mut walk = Walk::new_zeroed();
        walk.start(&layout, &Noise(seed), &Registers { pc, sp: STACK, fp, r13: fp, r15: seed, ..Registers::default() });
        let steps = (0..MAX_STEPS).take_while(|_| walk.step(&layout, &Noise(seed))).count();
        prop_assert!(walk.record.header.frames as usize <= MAX_FRAMES.min(steps + 1));
        // No return address here is the call stub's.
        prop_assert_ne!(walk.record.header.outcome, outcome::WHOLE);
    }
}
