//! The lifecycle of one container: its record, its snapshot and its task.

use std::sync::Arc;
use std::time::Duration;

use containerd_client::services::v1::snapshots::RemoveSnapshotRequest;
use containerd_client::services::v1::{
    CloseIoRequest, Container, CreateContainerRequest, CreateTaskRequest, DeleteContainerRequest,
    DeleteTaskRequest, KillRequest, StartRequest, WaitRequest, container,
};
use containerd_client::tonic::Code;
use levada_cgroup::Memory;
use levada_system::blocking;
use prost_types::Any;
use rustix::process::Signal;
use serde_json::Value;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

use super::daemon::{Daemon, Reply, SNAPSHOTTER, clean_up, request, unique, within};
use super::first::FirstProcess;
use super::images::Image;
use super::output::Fifos;
use super::{outage, snapshot, strays};
use crate::{Exit, Namespace};

const START_TIMEOUT: Duration = Duration::from_secs(120);
const REMOVE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long containerd has to say how a process ended, once that is known to have happened.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const KILLED: i32 = 128 + Signal::KILL.as_raw();

pub(crate) struct Task {
    daemon: Daemon,
    id: String,
    exit: JoinHandle<Exit>,
    first: Option<Arc<FirstProcess>>,
    pub(crate) pid: u32,
    pub(crate) memory: Option<Arc<Memory>>,
    /// Its network, whose names are resolved while this is held.
    pub(super) namespace: Option<Arc<Namespace>>,
}

/// Returns a name for a container, its snapshot and its cgroup. containerd allows 76 characters,
/// and no two dashes in a row.
pub(super) fn new_id(name: &str) -> String {
    let name: String = name.chars().take(48).collect();
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    unique(&words.fold("levada".to_owned(), |id, word| id + "-" + word))
}

impl Task {
    pub(super) async fn start(
        daemon: &Daemon,
        id: String,
        image: &Image,
        spec: &Value,
        fifos: &Fifos,
    ) -> anyhow::Result<Task> {
        let started = within(START_TIMEOUT, run(daemon, &id, image, spec, fifos)).await;
        if started.is_err() {
            clean_up(daemon, remove_half_made(daemon.clone(), id.clone())).await;
        }
        let Started { pid, first, memory } = started?;
        let exit = tokio::spawn(wait(daemon.clone(), id.clone(), first.clone(), memory.clone()));
        Ok(Task { daemon: daemon.clone(), id, exit, first, pid, memory, namespace: None })
    }

    /// Opens the container's stdin, and has the shim close its own writer, or the program would
    /// never see the end of its input.
    pub(super) async fn take_stdin(&self, fifos: &Fifos) -> anyhow::Result<pipe::Sender> {
        let take = async {
            let stdin = loop {
                match fifos.open_stdin() {
                    Ok(stdin) => break stdin,
                    Err(_) => tokio::time::sleep(Duration::from_millis(1)).await,
                }
            };
            let close = request(CloseIoRequest {
                container_id: self.id.clone(),
                stdin: true,
                ..Default::default()
            });
            self.daemon
                .tasks()
                .close_io(close)
                .await
                .answer("handing over its stdin")
                .map(|()| stdin)
        };
        within(START_TIMEOUT, take).await
    }

    /// Waits for the task to exit. Do not call this again once it has returned.
    pub(crate) async fn exited(&mut self) -> Exit {
        (&mut self.exit).await.unwrap_or(Exit::Unknown)
    }

    pub(crate) async fn remove(self) {
        if let Some(first) = &self.first {
            first.kill();
            let _ = tokio::time::timeout(REMOVE_TIMEOUT, first.ended()).await;
        }
        let (daemon, id) = (self.daemon.clone(), self.id.clone());
        clean_up(&self.daemon, async move {
            if remove(&daemon, &id).await.is_err() {
                remove_half_made(daemon, id).await;
            }
        })
        .await;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.exit.abort();
    }
}

struct Started {
    pid: u32,
    first: Option<Arc<FirstProcess>>,
    memory: Option<Arc<Memory>>,
}

/// Creates and starts a container. Its record is made first and removed last: that leads `sweep` to
/// the rest, and keeps the collector from the snapshot with no need for a lease.
async fn run(
    daemon: &Daemon,
    id: &str,
    image: &Image,
    spec: &Value,
    fifos: &Fifos,
) -> anyhow::Result<Started> {
    let container = Container {
        id: id.into(),
        labels: daemon.owner_labels(),
        image: image.name.clone(),
        runtime: Some(container::Runtime { name: "io.containerd.runc.v2".into(), options: None }),
        spec: Some(Any {
            type_url: "types.containerd.io/opencontainers/runtime-spec/1/Spec".into(),
            value: spec.to_string().into_bytes(),
        }),
        snapshotter: SNAPSHOTTER.into(),
        snapshot_key: id.into(),
        ..Default::default()
    };
    let create = request(CreateContainerRequest { container: Some(container) });
    daemon.containers().create(create).await.answer("recording the container")?;

    let prepare = || request(snapshot::new(id, image.layers.top()));
    let rootfs = snapshot::prepare(daemon, prepare, "preparing its root").await?;

    let [stdin, stdout, stderr] = fifos.addresses();
    let create = request(CreateTaskRequest {
        container_id: id.into(),
        rootfs,
        stdin,
        stdout,
        stderr,
        ..Default::default()
    });
    let pid = daemon.tasks().create(create).await.answer("creating its task")?.pid;
    let first = FirstProcess::open(pid);
    let memory = Memory::of_process(pid, id)
        .inspect_err(|error| tracing::warn!("cannot watch the memory of container {id}: {error}"));
    let start = request(StartRequest { container_id: id.into(), ..Default::default() });
    daemon.tasks().start(start).await.answer("starting its task")?;
    // Only its cgroup proves that the id means the same process here as it does to containerd.
    let first = first.ok().filter(|_| memory.is_ok());
    Ok(Started { pid, first: first.map(Arc::new), memory: memory.ok().map(Arc::new) })
}

async fn wait(
    daemon: Daemon,
    id: String,
    first: Option<Arc<FirstProcess>>,
    memory: Option<Arc<Memory>>,
) -> Exit {
    let ask = || async {
        let wait = request(WaitRequest { container_id: id.clone(), ..Default::default() });
        daemon.tasks().wait(wait).await.answer("waiting for its end")
    };
    let ended_unannounced = async {
        let Some(first) = first else { return std::future::pending().await };
        first.ended().await;
        tokio::time::sleep(STATUS_TIMEOUT).await;
    };
    let status = tokio::select! {
        biased;
        reply = outage::retry_until_answered(ask) => reply
            .inspect_err(|error| tracing::warn!("lost sight of container {id}: {error:#}"))
            .map(|reply| reply.exit_status as i32)
            .ok(),
        () = ended_unannounced => None,
    };
    match status {
        // Ask the cgroup, since containerd's own OOM event may come after the exit, or never.
        Some(KILLED) | None if memory.as_deref().is_some_and(Memory::has_killed) => {
            Exit::OutOfMemory
        }
        // containerd reports a signal as shells do, so `exit(139)` looks like one too.
        Some(status @ 129..=192) => Exit::Signal(status - 128),
        Some(status) => Exit::Code(status),
        None => Exit::Unknown,
    }
}

/// Removes a container whose creation or removal was cut short, so that containerd may have lost
/// track of its shim. The steps are those of `sweep`.
async fn remove_half_made(daemon: Daemon, id: String) {
    let attempt = || async {
        daemon.answers().await?;
        let _ = within(REMOVE_TIMEOUT, remove_task(&daemon, &id)).await;
        // A task that resists loses its shim next, unless it was containerd that failed.
        daemon.answers().await?;
        let ids = [id.clone()].into();
        let cleared = blocking(move || strays::clear(&ids)).await;
        remove(&daemon, &id).await.and(cleared)
    };
    if let Err(error) = outage::retry_until_answered(attempt).await {
        tracing::warn!("cannot remove container {id}: {error:#}");
    }
}

/// Removes whichever parts of the container exist.
pub(super) async fn remove(daemon: &Daemon, id: &str) -> anyhow::Result<()> {
    within(REMOVE_TIMEOUT, async {
        remove_task(daemon, id).await?;
        let remove =
            request(RemoveSnapshotRequest { snapshotter: SNAPSHOTTER.into(), key: id.into() });
        daemon.snapshots().remove(remove).await.unless(Code::NotFound, "removing its root")?;
        let delete = request(DeleteContainerRequest { id: id.into() });
        daemon.containers().delete(delete).await.unless(Code::NotFound, "removing its record")?;
        Ok(())
    })
    .await
}

pub(super) async fn remove_task(daemon: &Daemon, id: &str) -> anyhow::Result<()> {
    let mut tasks = daemon.tasks();
    // The rest of its pid namespace dies with the first process.
    let kill = request(KillRequest {
        container_id: id.into(),
        signal: Signal::KILL.as_raw() as u32,
        ..Default::default()
    });
    // "Not found" may be a process that has ended, and whose shim is yet to hear of it.
    if tasks.kill(kill).await.unless(Code::NotFound, "killing it").is_ok() {
        let wait = request(WaitRequest { container_id: id.into(), ..Default::default() });
        let _ = tasks.wait(wait).await;
    }
    let delete = request(DeleteTaskRequest { container_id: id.into() });
    tasks.delete(delete).await.unless(Code::NotFound, "deleting its task")?;
    Ok(())
}
