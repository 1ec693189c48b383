//! What the runs whose home is this node need of the rest of the agent.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use levada_api::ClusterView;
use levada_engine::{Event, Start};
use levada_home::{End, Head, Host, Micros, Notices, Status, Target};
use levada_proto::{Blob, RunId};
use levada_workflow::Workflow;
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, CatalogView, Version};
use crate::control::VersionsHandle;
use crate::journal::Folder;
use crate::recorder::{self, Recorder, TraceSettings};
use crate::scheduler::{self, Input};

pub(crate) type Home = levada_home::Home<Node>;

/// What the operator says of runs. None is the default.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RunSettings {
    pub max_runs: Option<u32>,
    pub history_age: Option<Duration>,
    pub history_bytes: Option<u64>,
    pub steps_bytes: Option<u64>,
    pub logs_bytes: Option<u64>,
    pub traces: TraceSettings,
    /// How long a daemon that is asked to stop may take to finish its work.
    pub stop_timeout: Option<Duration>,
    pub salvage_journal: bool,
}

impl RunSettings {
    pub(crate) fn retention(&self) -> levada_home::Retention {
        let age = self.history_age.unwrap_or(Duration::from_secs(7 * 24 * 3600));
        levada_home::Retention { age, bytes: self.history_bytes.unwrap_or(1 << 30) }
    }

    pub(crate) fn step_log_limits(&self) -> levada_steplog::Limits {
        let [steps_bytes, logs_bytes] =
            [self.steps_bytes, self.logs_bytes].map(|bytes| bytes.unwrap_or(256 << 20));
        levada_steplog::Limits { steps_bytes, logs_bytes, age: self.retention().age }
    }

    pub(crate) fn max_runs(&self) -> usize {
        self.max_runs.unwrap_or(10_000) as usize
    }

    pub(crate) fn stop_timeout(&self) -> Duration {
        self.stop_timeout.unwrap_or(Duration::from_secs(60))
    }
}

pub(crate) fn target(version: Arc<Version>) -> Target<Arc<Version>> {
    let workflow = &version.workflow;
    Target {
        workflow: workflow.name.as_str().into(),
        version_id: version.id.as_str().into(),
        durability: workflow.durability,
        timeout: workflow.timeout,
        has_handlers: workflow.graph.outer_try().is_some(),
        version,
    }
}

pub(crate) struct Node {
    pub scheduler: scheduler::Handle,
    pub versions: VersionsHandle,
    pub catalog: CatalogView,
    pub cluster: ClusterView,
    pub recorder: Arc<Recorder>,
}

impl Host for Node {
    type Files = Folder;
    type Version = Arc<Version>;

    fn workflow(version: &Arc<Version>) -> &Workflow {
        &version.workflow
    }

    fn clock(&self) -> Micros {
        recorder::wall_clock()
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(task);
    }

    async fn load(&self, version: &str) -> Result<Arc<Version>, String> {
        self.versions.load(version).await
    }

    async fn active(&self, workflow: &str) -> Result<Target<Arc<Version>>, String> {
        let mut catalog = self.catalog.clone();
        let is_known = |catalog: &Arc<Catalog>| {
            catalog.closed != Catalog::STARTING
                && (catalog.active.contains_key(workflow)
                    || self.cluster.borrow().active(workflow).is_none())
        };
        let Ok(deployed) =
            catalog.wait_for(is_known).await.map(|catalog| catalog.active.get(workflow).cloned())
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

    async fn stow(&self, version: &Arc<Version>, bytes: Bytes) -> Blob {
        version.buffers.adopt(bytes.clone()).await.unwrap_or(Blob::Heap(bytes))
    }

    fn start(&self, version: &Arc<Version>, start: Start, notices: Notices) {
        self.scheduler.tell(Input::Start { version: version.clone(), start, notices });
    }

    fn tell(&self, event: Event) {
        self.scheduler.tell(Input::Engine(event));
    }

    fn trace(&self, id: RunId, head: &Head, end: &End) {
        self.recorder.traces.run(id, head, end);
    }

    fn count(&self, version: &Arc<Version>, end: Option<(Status, Duration)>) {
        let meters = &version.meters;
        let Some((status, took)) = end else { return meters.active_runs.inc() };
        meters.active_runs.dec();
        meters.run_duration.observe(took.as_secs_f64());
        match status {
            Status::Succeeded => meters.succeeded.inc(),
            Status::Cancelled => meters.cancelled.inc(),
            _ => meters.failed.inc(),
        }
    }
}
