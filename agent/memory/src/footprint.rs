//! What a function has used lately, and the limit that follows from it.

use levada_proto::limits::memory_margin_bytes;

/// The length of a span, in multiples of `reclaim_after` calls. A peak is remembered for one to two
/// spans.
const MEMORY_SPAN: u64 = 5;

/// The smallest change to a limit that is worth making.
pub(crate) const STEP_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub(crate) struct Footprint {
    calls: u64,
    /// The highest peak of the span under way, and of the one before it.
    peaks: [u64; 2],
}

/// A lowered memory limit, with its warning level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lowered {
    pub limit_bytes: u64,
    /// The usage at which the limit is raised again, early enough to do so before it is reached.
    pub warning_bytes: u64,
}

impl Footprint {
    pub(crate) fn note(&mut self, peak_bytes: u64, reclaim_after: u32) {
        if self.calls.is_multiple_of(u64::from(reclaim_after) * MEMORY_SPAN) {
            self.peaks = [0, self.peaks[0]];
        }
        self.calls += 1;
        self.peaks[0] = self.peaks[0].max(peak_bytes);
    }

    /// Returns the limit for the function's instances, or None if they should have all their
    /// `memory`.
    pub(crate) fn lowered(&self, memory_bytes: u64, reclaim_after: u32) -> Option<Lowered> {
        let peak = self.peaks[0].max(self.peaks[1]);
        let margin = memory_margin_bytes(peak);
        let is_known = reclaim_after > 0 && self.calls >= reclaim_after.into() && peak > 0;
        let lowered = Lowered {
            limit_bytes: (peak + margin).next_multiple_of(1 << 20),
            warning_bytes: peak + margin / 3,
        };
        (is_known && lowered.limit_bytes + STEP_BYTES <= memory_bytes).then_some(lowered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_comes_down_after_enough_calls_and_remembers_a_spike_for_a_while() {
        let mut footprint = Footprint::default();
        let mut limit_after = |calls, peak_mib: u64, reclaim_after| {
            (0..calls).for_each(|_| footprint.note(peak_mib << 20, reclaim_after));
            footprint.lowered(512 << 20, reclaim_after).map(|lowered| lowered.limit_bytes >> 20)
        };
        assert_eq!(limit_after(19, 32, 20), None);
        assert_eq!(limit_after(1, 32, 20), Some(67));
        assert_eq!(limit_after(1, 450, 20), None);
        assert_eq!(limit_after(100, 32, 20), None);
        assert_eq!(limit_after(100, 32, 20), Some(67));
        assert_eq!(limit_after(100, 32, 0), None);
    }
}
