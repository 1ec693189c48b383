//! The rows of a cluster with a database.

pub mod dbos;
pub mod listing;
pub mod takeover;

use levada_rig::Postgres;

use crate::report::Report;

/// Starts a server, or notes that there is none.
fn postgres(report: &mut Report) -> Option<Postgres> {
    let server = Postgres::start();
    if server.is_none() {
        report.note("Skipped: PostgreSQL is not installed.");
    }
    server
}
