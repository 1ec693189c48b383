//! The life of one container: its record, its snapshot and its task.

use std::sync::Arc;
use std::time::Duration;

use containerd_client::services::v1::snapshots::{PrepareSnapshotRequest, RemoveSnapshotRequest};
use containerd_client::services::v1::{
    Container, CreateContainerRequest, CreateTaskRequest, DeleteContainerRequest,
    DeleteTaskRequest, KillRequest, StartRequest, WaitRequest, container,
};
use containerd_client::tonic::Code;
use levada_cgroup::Memory;
use prost_types::Any;
use rustix::process::Signal;
use serde_json::Value;
use tokio::task::JoinHandle;

use super::daemon::{Daemon, Reply, SNAPSHOTTER, request, unique, within};
use super::image::Image;
use super::output::Fifo;
use super::strays;
use crate::{Exit, off_thread};

const START_TIMEOUT: Duration = Duration::from_secs(120);
const REMOVE_TIMEOUT: Duration = Duration::from_secs(60);
/// Containers outlive a restart of containerd, if it is back within this many seconds.
const RESTART_SECONDS: u32 = 30;
const KILLED: i32 = 128 + Signal::KILL.as_raw();

pub(crate) struct Task {
    daemon: Daemon,
    id: String,
    exit: JoinHandle<Exit>,
    pub(crate) pid: u32,
    pub(crate) memory: Option<Arc<Memory>>,
}

/// Names the container, its snapshot and its cgroup. containerd allows 76 characters, and no two
/// dashes in a row.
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
        fifo: &Fifo,
    ) -> anyhow::Result<Task> {
        let started = within(START_TIMEOUT, run(daemon, &id, image, spec, fifo)).await;
        if started.is_err() {
            remove_or_log(daemon, &id).await;
            // A time-out cuts containerd short, as an agent's death does.
            let ids = [id.clone()].into();
            if let Err(error) = off_thread(move || strays::clear(&ids)).await {
                tracing::warn!("cannot clear up after container {id}: {error:#}");
            }
        }
        let (pid, memory) = started?;
        let exit = tokio::spawn(wait(daemon.clone(), id.clone(), memory.clone()));
        Ok(Task { daemon: daemon.clone(), id, exit, pid, memory })
    }

    /// Not to be called again once it has returned.
    pub(crate) async fn exited(&mut self) -> Exit {
        (&mut self.exit).await.unwrap_or(Exit::Unknown)
    }

    pub(crate) async fn remove(self) {
        remove_or_log(&self.daemon, &self.id).await;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.exit.abort();
    }
}

/// The record is made first and removed last. It leads `sweep` to the rest, and it keeps the
/// collector from the snapshot with no need for a lease.
async fn run(
    daemon: &Daemon,
    id: &str,
    image: &Image,
    spec: &Value,
    fifo: &Fifo,
) -> anyhow::Result<(u32, Option<Arc<Memory>>)> {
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

    let prepare = request(PrepareSnapshotRequest {
        snapshotter: SNAPSHOTTER.into(),
        key: id.into(),
        parent: image.layers.top().into(),
        ..Default::default()
    });
    let rootfs = daemon.snapshots().prepare(prepare).await.answer("preparing its root")?.mounts;

    let create = request(CreateTaskRequest {
        container_id: id.into(),
        rootfs,
        stdout: fifo.address(),
        stderr: fifo.address(),
        ..Default::default()
    });
    let pid = daemon.tasks().create(create).await.answer("creating its task")?.pid;
    let memory = Memory::of_process(pid, id)
        .inspect_err(|error| tracing::warn!("cannot watch the memory of container {id}: {error}"));
    let start = request(StartRequest { container_id: id.into(), ..Default::default() });
    daemon.tasks().start(start).await.answer("starting its task")?;
    Ok((pid, memory.ok().map(Arc::new)))
}

async fn wait(daemon: Daemon, id: String, memory: Option<Arc<Memory>>) -> Exit {
    let mut failures = 0;
    loop {
        let wait = request(WaitRequest { container_id: id.clone(), ..Default::default() });
        let status = match daemon.tasks().wait(wait).await {
            // containerd reports a signal as shells do, so `exit(139)` looks like one too.
            Ok(reply) => match reply.into_inner().exit_status as i32 {
                // containerd's own event may come after the exit, or never.
                KILLED if memory.as_deref().is_some_and(Memory::has_killed) => {
                    return Exit::OutOfMemory;
                }
                status @ 129..=192 => return Exit::Signal(status - 128),
                status => return Exit::Code(status),
            },
            Err(status) => status,
        };
        failures += 1;
        if status.code() == Code::NotFound || failures > RESTART_SECONDS {
            tracing::warn!("lost sight of container {id}: {}", status.message());
            return Exit::Unknown;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn remove_or_log(daemon: &Daemon, id: &str) {
    if let Err(error) = remove(daemon, id).await {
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
    // These fail for a task that has just ended. If it still runs, deleting it says so.
    if tasks.kill(kill).await.is_ok() {
        let wait = request(WaitRequest { container_id: id.into(), ..Default::default() });
        let _ = tasks.wait(wait).await;
    }
    let delete = request(DeleteTaskRequest { container_id: id.into() });
    tasks.delete(delete).await.unless(Code::NotFound, "deleting its task")?;
    Ok(())
}
