//! Hands timetables from a drained node to each workflow's next coordinator.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use levada_proto::{NodeId, RunId};
use serde::de::DeserializeOwned;

use super::timetable::Timetable;
use super::timetables::{Name, Timetables};
use crate::peers::Peers;

/// How long a former coordinator may take to answer about a run. All schedules on this node wait
/// meanwhile.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

impl Timetables {
    /// Fetches a workflow's timetables from its former coordinator, and returns once they are on
    /// disk.
    ///
    /// A table may list a firing whose run has already started there. That run's key, which is
    /// handed over too, keeps it from starting again.
    pub async fn take_over(
        &self,
        peers: &Peers,
        from: NodeId,
        workflow: &str,
        since: u64,
    ) -> io::Result<()> {
        let tables: BTreeMap<String, Timetable> =
            ask(peers, from, format!("/peer/schedules/{workflow}")).await?;
        for (schedule, table) in tables {
            let name = Name { workflow, since, schedule: &schedule };
            // After a restart the handover is repeated, and this node may have got further by then.
            if self.get(name).is_none() {
                self.set(name, table);
            }
        }
        self.save().await
    }
}

/// Asks the former coordinator whether a run that it started is under way. Returns false if it does
/// not answer, so that the schedule goes on.
pub(super) async fn is_under_way(peers: &Peers, run: RunId) -> bool {
    let answer = ask(peers, run.home, format!("/peer/under-way/{run}"));
    matches!(tokio::time::timeout(ANSWER_TIMEOUT, answer).await, Ok(Ok(true)))
}

async fn ask<T: DeserializeOwned>(peers: &Peers, node: NodeId, path: String) -> io::Result<T> {
    Ok(serde_json::from_slice(&peers.fetch(node, path).await?)?)
}
