//! What the runs whose home is this node need of the rest of the agent.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::to_bytes;
use axum::extract::Request;
use bytes::Bytes;
use levada_api::ClusterView;
use levada_engine::{Event, Start};
use levada_home::database::Loss;
use levada_home::queues::{Answer, Question};
use levada_home::{End, Head, Host, Incident, Micros, Notices, Stance, Status, Target};
use levada_postgres::Postgres;
use levada_proto::limits::INLINE_BYTES;
use levada_proto::{Blob, NodeId, RunId, TermId};
use levada_store::Store;
use levada_workflow::Workflow;
use tokio::time::Instant;

use crate::journal::Folder;
use crate::observe::{Metrics, Recorder};
use crate::peers::Peers;
use crate::shards::Shards;
use crate::version::{Closed, Serving, ServingView, Version};
use crate::versions::VersionsHandle;

pub(crate) type Home = levada_home::Home<HomeHost>;

/// Where peers ask this node's home about queues.
pub(crate) const QUEUES_PATH: &str = "/peer/queues";

pub(crate) fn target(version: Arc<Version>) -> Target<Arc<Version>> {
    let workflow = &version.workflow;
    Target {
        workflow: workflow.name.as_str().into(),
        version_id: version.loaded.id.as_str().into(),
        durability: workflow.durability,
        timeout: workflow.timeout,
        has_handlers: workflow.graph.outer_try().is_some(),
        version,
    }
}

pub(crate) struct HomeHost {
    pub shards: Shards,
    pub versions: VersionsHandle,
    pub store: Store,
    pub serving: ServingView,
    pub cluster: ClusterView,
    pub peers: Peers,
    pub recorder: Arc<Recorder>,
    pub metrics: Arc<Metrics>,
}

impl Host for HomeHost {
    type Files = Folder;
    type Database = Postgres;
    type Version = Arc<Version>;

    fn workflow(version: &Arc<Version>) -> &Workflow {
        &version.workflow
    }

    fn clock(&self) -> Micros {
        levada_system::wall_clock()
    }

    fn random(&self) -> u64 {
        levada_system::random_u64()
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(task);
    }

    async fn load(&self, version: &str) -> Result<Arc<Version>, String> {
        self.versions.load(version).await
    }

    async fn active(&self, workflow: &str) -> Result<Target<Arc<Version>>, String> {
        let mut serving = self.serving.clone();
        let is_known = |Serving { catalog, closed }: &Serving| {
            *closed != Some(Closed::Starting)
                && (catalog.active.contains_key(workflow)
                    || self.cluster.borrow().active(workflow).is_none())
        };
        let Ok(deployed) =
            serving.wait_for(is_known).await.map(|now| now.catalog.active.get(workflow).cloned())
        else {
            // The agent is stopping, which must fail no run.
            return std::future::pending().await;
        };
        let missing = || {
            format!(
                "no workflow `{workflow}` is deployed; deploy it, or give both folders to `levada dev`"
            )
        };
        deployed.map(|deployed| target(deployed.version)).ok_or_else(missing)
    }

    async fn store_bytes(&self, version: &Arc<Version>, bytes: Bytes) -> Blob {
        // A small piece must not keep the whole of its record in memory.
        let bytes =
            if bytes.len() <= INLINE_BYTES { Bytes::copy_from_slice(&bytes) } else { bytes };
        version.loaded.buffers.adopt(bytes.clone()).await.unwrap_or(Blob::Heap(bytes))
    }

    async fn keep_bytes(&self, bytes: Bytes) -> Bytes {
        self.store.keep(bytes).await
    }

    fn start(&self, version: &Arc<Version>, start: Start, notices: Notices) {
        self.shards.start_epoch(version.clone(), start, notices);
    }

    fn tell(&self, event: Event) {
        self.shards.tell_engine(event);
    }

    fn trace(&self, id: RunId, head: &Head, end: &End) {
        self.recorder.traces.run(id, head, end);
    }

    fn extend_lease(&self, term: TermId, until: Instant) {
        let until = until.into_std().saturating_duration_since(self.recorder.origin);
        self.shards.tell_engine(Event::Leased(term, until));
    }

    fn stance(&self) -> Stance {
        match self.serving.borrow().closed {
            None => Stance::Serving,
            Some(Closed::Starting) => Stance::Starting,
            Some(Closed::Draining | Closed::Stopping) => Stance::Leaving,
        }
    }

    fn coordinator(&self, workflow: &str) -> Option<(NodeId, u64)> {
        let coordinator = *self.cluster.borrow().coordinators.get(workflow)?;
        coordinator.from.is_none().then_some((coordinator.node, coordinator.since))
    }

    async fn ask_peer(&self, node: NodeId, question: Question) -> io::Result<Answer> {
        if self.cluster.borrow().member(node).is_none() {
            return Err(io::ErrorKind::NotFound.into());
        }
        let request = Request::post(QUEUES_PATH).body(serde_json::to_vec(&question)?.into());
        let response = self.peers.ask(node, request.map_err(io::Error::other)?).await;
        let response = response.map_err(io::Error::other)?;
        if !response.status().is_success() {
            return Err(io::Error::other(format!("it answered {}", response.status())));
        }
        let body = to_bytes(response.into_body(), usize::MAX).await.map_err(io::Error::other)?;
        Ok(serde_json::from_slice(&body)?)
    }

    fn may_start_queued(&self) -> bool {
        self.serving.borrow().closed != Some(Closed::Stopping)
    }

    fn awaits_journals(&self) -> bool {
        self.cluster.borrow().awaits_journals()
    }

    fn count_departure(&self, version: &Arc<Version>) {
        version.metrics.active_runs.dec();
    }

    fn count_scheduled_failure(&self, workflow: &str, at: Micros) {
        let failed_at = self.metrics.schedules.failed_at.with_label_values(&[workflow]);
        failed_at.set(Duration::from_micros(at).as_secs() as i64);
    }

    fn count_incident(&self, incident: Incident) {
        let metrics = &self.metrics.database;
        match incident {
            Incident::Takeover(runs) => metrics.runs_taken_over.inc_by(runs as u64),
            Incident::TermLost(Loss::Replaced) => metrics.replacements.inc(),
            Incident::TermLost(Loss::Rewound) => {}
        }
    }

    fn count(&self, version: &Arc<Version>, end: Option<(Status, Duration)>) {
        let metrics = &version.metrics;
        let Some((status, took)) = end else { return metrics.active_runs.inc() };
        metrics.active_runs.dec();
        metrics.run_duration.observe(took.as_secs_f64());
        match status {
            Status::Succeeded => metrics.succeeded.inc(),
            Status::Cancelled => metrics.cancelled.inc(),
            _ => metrics.failed.inc(),
        }
    }
}
