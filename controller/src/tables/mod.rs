//! The controller's statements to the database.

mod audit;
pub(crate) mod health;
pub(crate) mod history;
mod state;

pub(crate) use audit::AuditTable;
pub(crate) use state::{LEASE, Standing, StateTable};
