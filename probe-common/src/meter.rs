//! Thins out frequent events, so that each one that is kept has a known chance.

use zerocopy::FromBytes;

/// A chance of one.
pub const CERTAIN: u32 = 1 << 20;
const WINDOW_NS: u64 = 1_000_000_000;

#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub struct Meter {
    window_ns: u64,
    total: u64,
    previous_total: u64,
}

impl Meter {
    /// The chance to give an event, in proportion to its `size`, so that about `budget` a second are kept.
    /// While the sizes of a second add up to no more than `whole`, all are.
    #[inline(always)]
    pub fn chance(&mut self, now_ns: u64, size: u64, whole: u64, budget: u64) -> u32 {
        let age = now_ns.wrapping_sub(self.window_ns);
        if age >= WINDOW_NS {
            let previous_total = if age < 2 * WINDOW_NS { self.total } else { 0 };
            *self = Self { window_ns: now_ns, total: 0, previous_total };
        }
        self.total = self.total.wrapping_add(size);
        let (share, total) = (size.wrapping_mul(budget), self.total.max(self.previous_total));
        if share.max(whole) >= total {
            return CERTAIN;
        }
        (share.wrapping_mul(CERTAIN.into()).checked_div(total).unwrap_or(0) as u32).max(1)
    }
}

/// The chance that at least one of two draws succeeds.
#[inline(always)]
pub fn either(first: u32, second: u32) -> u32 {
    let missed = u64::from(CERTAIN.wrapping_sub(first)).wrapping_mul(CERTAIN.wrapping_sub(second).into());
    CERTAIN.wrapping_sub(missed.div_ceil(CERTAIN.into()) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected number of events kept in the third second.
    fn kept(rate: u64, size: impl Fn(u64) -> u64) -> f64 {
        let mut meter = Meter::default();
        let chances = (0..3 * rate)
            .map(|event| meter.chance(WINDOW_NS + event * WINDOW_NS / rate, size(event), 300, 100));
        chances.collect::<Vec<_>>()[2 * rate as usize..].iter().map(|&chance| f64::from(chance)).sum::<f64>()
            / f64::from(CERTAIN)
    }

    #[test]
    fn rare_events_are_all_kept_and_frequent_ones_to_the_budget() {
        assert_eq!(kept(300, |_| 1), 300.0);
        assert!((kept(100_000, |_| 1) - 100.0).abs() < 1.0);
        assert!((kept(10_000, |event| 1 + event % 50) - 100.0).abs() < 1.0);
        assert_eq!([either(CERTAIN / 2, CERTAIN / 2), either(1, CERTAIN)], [CERTAIN / 4 * 3, CERTAIN]);
    }
}
