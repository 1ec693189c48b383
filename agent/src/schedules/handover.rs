//! When a node is drained, each workflow's next coordinator goes on from its timetables.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use levada_api::{Problem, Segments, json_response};
use levada_proto::{NodeId, RunId};
use serde::de::DeserializeOwned;

use super::timetable::Timetable;
use super::timetables::{Name, Timetables};
use crate::http::Api;
use crate::peers::Peers;

/// All schedules on this node wait while a former coordinator is asked about a run.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

impl Timetables {
    /// Fetches a workflow's timetables from its former coordinator, and returns once they are on disk.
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

/// Asks the former coordinator that started a run. False if it does not answer, so that the schedule goes on.
pub(super) async fn is_under_way(peers: &Peers, run: RunId) -> bool {
    let answer = ask(peers, run.home, format!("/peer/under-way/{run}"));
    matches!(tokio::time::timeout(ANSWER_TIMEOUT, answer).await, Ok(Ok(true)))
}

async fn ask<T: DeserializeOwned>(peers: &Peers, node: NodeId, path: String) -> io::Result<T> {
    Ok(serde_json::from_slice(&peers.fetch(node, path).await?)?)
}

pub(crate) async fn tell_timetables(
    State(api): State<Arc<Api>>,
    workflow: Segments<String>,
) -> Result<Response, Problem> {
    Ok(json_response(api.timetables.latest_of(&workflow?.0)))
}

pub(crate) async fn tell_under_way(
    State(api): State<Arc<Api>>,
    run: Segments<String>,
) -> Result<Response, Problem> {
    Ok(json_response(run?.0.parse().is_ok_and(|run| api.home.is_under_way(run))))
}
