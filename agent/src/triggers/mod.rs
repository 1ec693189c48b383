//! Starts runs by the clock. Webhooks are a route of `http`.

mod handle;
mod handover;
mod keys;
mod lateness;
mod schedules;
mod sharing;
mod timetable;
mod timetables;

pub(crate) use handle::SchedulesHandle;
pub(crate) use keys::{KEY_PREFIX, run_of_firing};
pub(crate) use schedules::Schedules;
pub(crate) use timetable::Skipped;
pub(crate) use timetables::{Tables, Timetables};
