//! Starts runs by the clock. Webhooks are a route of `http`.

mod handover;
mod schedules;
mod sharing;
mod timetable;
mod timetables;

pub(crate) use schedules::{KEY_PREFIX, Schedules};
pub(crate) use timetables::Timetables;
