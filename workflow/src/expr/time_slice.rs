//! Lets a thread that must not stall try work on values, and give up on what would take long.

use std::cell::Cell;

use levada_proto::Value;

/// The units in a short slice, which take about a millisecond. A unit is one term, one item of a
/// list, or 32 bytes of text.
const SHORT_UNITS: u64 = 20_000;
/// The bytes of JSON that can be parsed or written in the time of one unit.
const JSON_BYTES_A_UNIT: u64 = 4;

/// How much more work may be done on the calling thread. It never changes a result: work that
/// outgrows a short slice is thrown away, and done again elsewhere with an unlimited one.
pub struct TimeSlice {
    /// The units that are left, or `None` if there is no limit.
    units_left: Cell<Option<u64>>,
}

/// The error of work that has used up its slice.
#[derive(Debug, thiserror::Error)]
#[error("it must be evaluated on another thread")]
pub struct SliceExceeded;

impl TimeSlice {
    pub fn unlimited() -> Self {
        Self { units_left: Cell::new(None) }
    }

    /// Does the work within a short slice. Returns None if that was not enough.
    pub fn try_short<T>(work: impl FnOnce(&Self) -> T) -> Option<T> {
        let slice = Self { units_left: Cell::new(Some(SHORT_UNITS)) };
        let result = work(&slice);
        (!slice.is_exceeded()).then_some(result)
    }

    /// Pays for [`Value::unpacked`].
    pub fn pay_to_unpack(&self, value: &Value) -> Result<(), SliceExceeded> {
        self.pay(value.unpacking_cost() / JSON_BYTES_A_UNIT)
    }

    /// Pays for going through a whole value as JSON.
    pub fn pay_to_read(&self, value: &Value) -> Result<(), SliceExceeded> {
        self.pay(value.weight().reading_cost() / JSON_BYTES_A_UNIT)
    }

    pub(super) fn pay(&self, units: u64) -> Result<(), SliceExceeded> {
        self.units_left.update(|left| left.map(|left| left.saturating_sub(units)));
        if self.is_exceeded() { Err(SliceExceeded) } else { Ok(()) }
    }

    pub(super) fn is_exceeded(&self) -> bool {
        self.units_left.get() == Some(0)
    }
}
