//! A started instance, in either runtime.

use std::sync::Arc;

use levada_cgroup::Memory;

use crate::disk::{DiskGuard, TmpFolder};
use crate::{Exit, Launch, Pipes, Signaller, containerd, process};

/// The process group or the container of one instance.
pub struct Sandbox {
    running: Running,
    pipes: Option<Pipes>,
    exit: Option<Exit>,
    signaller: Option<Arc<Signaller>>,
    tmp: Option<Arc<TmpFolder>>,
}

pub(crate) enum Running {
    Group(Box<process::Group>),
    Task(containerd::Task),
}

impl Sandbox {
    pub(crate) fn new(
        running: Running,
        pipes: Option<Pipes>,
        launch: &Launch,
        guard: &DiskGuard,
    ) -> Self {
        let mut sandbox = Self { running, pipes, exit: None, signaller: None, tmp: None };
        // A container's pid means the same process here only if its cgroup was found by it.
        let is_known = !matches!(&sandbox.running, Running::Task(task) if task.memory.is_none());
        sandbox.signaller =
            sandbox.pid().filter(|_| is_known).and_then(Signaller::open).map(Arc::new);
        sandbox.tmp = sandbox.signaller().map(|instance| guard.watch(launch, instance));
        sandbox
    }

    /// Returns what sends it signals, or `None` if it ended as it started.
    pub fn signaller(&self) -> Option<Arc<Signaller>> {
        self.signaller.clone()
    }

    pub fn take_pipes(&mut self) -> Option<Pipes> {
        self.pipes.take()
    }

    /// Returns its memory cgroup. A process has none where [`crate::process_cgroups`] fails.
    pub fn memory(&self) -> Option<Arc<Memory>> {
        match &self.running {
            Running::Group(group) => group.memory().cloned(),
            Running::Task(task) => task.memory.clone(),
        }
    }

    /// Returns the host's pid of its first process, or `None` once [`Sandbox::exited`] has
    /// returned.
    pub fn pid(&self) -> Option<u32> {
        match &self.running {
            _ if self.exit.is_some() => None,
            Running::Group(group) => group.id(),
            Running::Task(task) => Some(task.pid),
        }
    }

    /// Waits for it to exit. This is cancel-safe, and may be called again after it has returned.
    pub async fn exited(&mut self) -> Exit {
        let exit = match (self.exit, &mut self.running) {
            (Some(exit), _) => exit,
            (None, Running::Group(group)) => group.exited().await,
            (None, Running::Task(task)) => task.exited().await,
        };
        let verdict = self.tmp.take().and_then(|tmp| tmp.verdict.get().copied());
        *self.exit.insert(verdict.unwrap_or(exit))
    }

    /// Kills its processes, waits for them, and removes what it held. Call this even if it exited
    /// by itself.
    ///
    /// While containerd is away, only the processes are sure to have gone when this returns.
    pub async fn remove(self) {
        match self.running {
            Running::Group(group) => group.remove().await,
            Running::Task(task) => Box::pin(task.remove()).await,
        }
    }
}
