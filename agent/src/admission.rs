//! The one way in for new runs, whether a request, a webhook or a schedule asks for one. Only a
//! child run does not pass here: it belongs to a run that was admitted.

use std::collections::BTreeSet;
use std::sync::Arc;

use levada_api::ClusterView;
use levada_home::{Key, Refusal, Request, Run, WhenFull, check_input};
use levada_proto::{NodeId, Span, Value};
use tokio::sync::watch;

use crate::home::{Home, target};
use crate::version::{Closed, Deployed, ServingView, Version};

/// The handovers of keys that are complete here, each as its workflow and `Coordinator::since`.
pub(crate) type Handovers = watch::Sender<BTreeSet<(String, u64)>>;

pub(crate) struct Admission {
    pub node: NodeId,
    pub cluster: ClusterView,
    pub serving: ServingView,
    pub home: Arc<Home>,
    pub handovers: Handovers,
}

pub(crate) struct NewRun {
    pub input: Value,
    pub key: Option<Key>,
    /// The instant of the schedule's firing that starts the run, in seconds since 1970.
    pub scheduled_at: Option<u64>,
    /// The parent of the run's span, if the run is traced.
    pub trace: Option<Span>,
    /// True if the client waits for the run's end, so that nothing is acknowledged before then.
    pub is_awaited: bool,
    /// False if the run must be refused where `concurrency` would have it replace another.
    pub may_replace: bool,
    /// The input's share of the node's memory budget. It is held until the run has ended.
    pub charge: Box<dyn Send + Sync>,
}

impl NewRun {
    pub fn new(input: Value, trace: Option<Span>) -> Self {
        Self {
            input,
            key: None,
            scheduled_at: None,
            trace,
            is_awaited: false,
            may_replace: true,
            charge: Box::new(()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Rejection {
    #[error("{0}")]
    Closed(Closed),
    #[error("no workflow `{0}` is deployed")]
    UnknownWorkflow(String),
    #[error("`{0}` is not loaded on this node yet")]
    NotLoaded(String),
    #[error("the keys of `{0}` are moving to another node; try again")]
    NotCoordinator(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl Admission {
    /// Starts a run of the active version, or finds the one that began with its key. It does not
    /// wait between its last checks and the run's start, so nothing can change there.
    pub async fn admit(&self, workflow: &str, run: NewRun) -> Result<Run, Rejection> {
        let NewRun { input, key, scheduled_at, trace, is_awaited, may_replace, charge } = run;
        let (target, queue) = loop {
            let version = self.active(workflow)?.version;
            let queue = check_input(&version.workflow, &input).await;
            if Arc::ptr_eq(&version, &self.active(workflow)?.version) {
                break (target(version), queue);
            }
        };
        let mut queue = match (queue, &key) {
            // The key's run may have begun on a version that took its input.
            (Err(refusal), Some(key)) => {
                let first = Box::pin(self.home.repeat(&target.workflow, key)).await;
                return Ok(first.unwrap_or(Err(refusal))?);
            }
            (queue, _) => queue?,
        };
        if let Some(queue) = &mut queue
            && queue.when_full == WhenFull::Replace
            && !may_replace
        {
            queue.when_full = WhenFull::Skip;
        }
        if key.is_some() && !self.shares_keys(workflow) {
            self.check_coordinator(workflow)?;
        }
        let parent = None;
        let request =
            Request { target, key, parent, scheduled_at, trace, input, queue, is_awaited, charge };
        if request.key.is_none() {
            return Ok(self.home.accept(request)?);
        }
        match Box::pin(self.home.accept_once(request)).await {
            // The key has come into the database before its run.
            Err(Refusal::KeyOnly(run, _)) if self.is_yet_to_move_in(run.home) => {
                Err(Rejection::NotCoordinator(workflow.into()))
            }
            outcome => Ok(outcome?),
        }
    }

    fn is_yet_to_move_in(&self, node: NodeId) -> bool {
        self.cluster.borrow().database.as_ref().is_some_and(|it| it.journals.contains(&node))
    }

    /// Returns true if this node looks for the workflow's keys in the database.
    pub fn shares_keys(&self, workflow: &str) -> bool {
        self.home.database().is_some() && self.cluster.borrow().shares_keys(workflow)
    }

    /// Returns the other node that should be the home of the version's runs, if one should. Without
    /// a database, runs that queue are at their coordinator, so no other node can hold up a queue.
    pub fn better_home(&self, version: &Version) -> Option<NodeId> {
        version.workflow.concurrency.as_ref()?;
        let cluster = self.cluster.borrow();
        let coordinator = cluster.coordinators.get(&version.workflow.name)?.node;
        (cluster.database.is_none() && coordinator != self.node).then_some(coordinator)
    }

    /// Checks whether a run would be admitted now, so that a refusal need not wait for a large
    /// input.
    pub fn precheck(&self, workflow: &str) -> Result<Arc<Version>, Rejection> {
        let version = self.active(workflow)?.version;
        self.home.has_room(workflow, version.workflow.durability)?;
        Ok(version)
    }

    pub fn check_open(&self) -> Result<(), Rejection> {
        self.serving.borrow().closed.map_or(Ok(()), |why| Err(Rejection::Closed(why)))
    }

    /// Returns the deployment that takes the workflow's new runs.
    pub fn active(&self, workflow: &str) -> Result<Deployed, Rejection> {
        self.check_open()?;
        match self.serving.borrow().catalog.active.get(workflow) {
            Some(deployed) => Ok(deployed.clone()),
            None if self.cluster.borrow().active(workflow).is_some() => {
                Err(Rejection::NotLoaded(workflow.to_owned()))
            }
            None => Err(Rejection::UnknownWorkflow(workflow.to_owned())),
        }
    }

    /// Checks that this node is the workflow's coordinator, and has the former coordinator's keys.
    pub fn check_coordinator(&self, workflow: &str) -> Result<(), Rejection> {
        let cluster = self.cluster.borrow();
        let has_keys = |since| {
            cluster.database.is_none()
                && self.handovers.borrow().contains(&(workflow.to_owned(), since))
        };
        match cluster.coordinators.get(workflow) {
            Some(it) if it.node == self.node && (it.from.is_none() || has_keys(it.since)) => Ok(()),
            _ => Err(Rejection::NotCoordinator(workflow.to_owned())),
        }
    }
}
