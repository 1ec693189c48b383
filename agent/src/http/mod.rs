//! The agent's HTTP API: runs here, and all else by way of `levada_api` or the controller.

mod backfill;
mod budget;
mod bulk;
mod coordinator;
mod describe;
mod dropped;
mod filters;
mod graph;
mod homes;
mod input;
mod integrations;
mod keys;
mod list;
mod logs;
mod nodes;
mod page;
mod paging;
mod problems;
mod readiness;
mod redrive;
mod refusals;
mod routes;
mod runs;
mod schedules;
mod starting;
mod state;
mod steps;
mod times;
mod usage;
mod values;

pub(crate) use budget::InputBudget;
pub(crate) use nodes::Nodes;
pub(crate) use readiness::Readiness;
pub(crate) use routes::Api;
pub(crate) use state::{Monitoring, Records, RunStarter, Runs, Scheduling};
