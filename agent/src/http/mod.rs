//! The agent's HTTP API: runs here, and all else by way of `levada_api` or the controller.

mod budget;
mod describe;
mod dropped;
mod forward;
mod gather;
mod graph;
mod input;
mod keys;
mod list;
mod logs;
mod outsiders;
mod page;
mod redrive;
mod routes;
mod runs;
mod starting;
mod steps;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
pub(crate) use budget::Budget;
use levada_api::{ClusterView, Problem, Segments, json_response, metrics_response, views};
use levada_proto::NodeId;

use crate::catalog::{CatalogView, Deployed};
use crate::control::{ControllerHandle, Handed};
use crate::home::Home;
use crate::memory::Warden;
use crate::metrics::Metrics;
use crate::peers::Peers;
use crate::rates::Rates;
use crate::recorder::Recorder;
use crate::scheduler;
use crate::schedules::Timetables;

pub(crate) struct Api {
    pub node: NodeId,
    pub cluster: ClusterView,
    pub catalog: CatalogView,
    pub scheduler: scheduler::Handle,
    pub controller: ControllerHandle,
    pub peers: Peers,
    pub home: Arc<Home>,
    pub handed: Handed,
    pub timetables: Arc<Timetables>,
    pub rates: Arc<Rates>,
    pub warden: Arc<Warden>,
    pub recorder: Arc<Recorder>,
    pub inputs: Arc<Budget>,
    pub metrics: Arc<Metrics>,
    /// The agent is about to exit, and has only runs that wait.
    pub closing: tokio_util::sync::CancellationToken,
}

impl Api {
    fn check_open(&self) -> Result<(), Problem> {
        self.catalog.borrow().closed.map_or(Ok(()), |why| Err(Problem::unavailable(why)))
    }

    fn active(&self, workflow: &str) -> Result<Deployed, Problem> {
        self.check_open()?;
        match self.catalog.borrow().active.get(workflow) {
            Some(deployed) => Ok(deployed.clone()),
            None if self.cluster.borrow().active(workflow).is_some() => {
                Err(Problem::unavailable(format!("`{workflow}` is not loaded on this node yet")))
            }
            None => Err(views::unknown_workflow(workflow)),
        }
    }
}

async fn ready(State(api): State<Arc<Api>>) -> Result<&'static str, Problem> {
    api.check_open()?;
    match api.home.disk_trouble() {
        Some(why) => Err(Problem::unavailable(format!("the journal has no room: {why}"))),
        None => Ok("ready\n"),
    }
}

async fn grant_turn(
    State(api): State<Arc<Api>>,
    path: Segments<(String, String, u64)>,
) -> Result<Response, Problem> {
    let (workflow, function, nanos) = path?.0;
    Ok(json_response(api.rates.grant(workflow, function, Duration::from_nanos(nanos))))
}

async fn metrics(State(api): State<Arc<Api>>) -> Result<Response, Problem> {
    usage::measure(&api).await;
    metrics_response(&api.metrics.registry)
}
