//! Clears away what an owner's dead agents left in containerd.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::anyhow;
use containerd_client::services::v1::{ListContainersRequest, ListRequest};
use futures_util::{StreamExt, stream};

use super::daemon::{Daemon, Reply, refusal, request, within};
use super::images::Lease;
use super::{strays, task};
use crate::{Error, Options};
use levada_system::blocking;

/// Time for containerd to finish, or undo, the last requests of an agent that has just died.
const SETTLE: Duration = Duration::from_millis(100);
const MAX_PASSES: u32 = 8;
const PASS_TIMEOUT: Duration = Duration::from_secs(300);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const REMOVALS_AT_ONCE: usize = 16;

pub(crate) async fn sweep(options: &Options) -> Result<(), Error> {
    let daemon = Daemon::connect(options).await?;
    let mut cause = anyhow!("more keep coming, so an agent may still be running");
    // The ids are kept from pass to pass, since a shim may appear after its record has gone.
    let mut seen = HashSet::new();
    for passes in 1..=MAX_PASSES {
        tokio::time::sleep(SETTLE * passes).await;
        match within(PASS_TIMEOUT, pass(&daemon, &mut seen)).await {
            Ok(0) => return Ok(()),
            Ok(_) => {}
            Err(error) => cause = error,
        }
    }
    let cause = format!("{cause:#}; `ctr --namespace levada containers ls` shows what is left");
    Err(Error::Sweep { owner: options.owner.clone(), cause })
}

/// Removes what the owner has, and returns how many things it found. Each snapshot belongs to a
/// container or a lease, and goes with it.
async fn pass(daemon: &Daemon, seen: &mut HashSet<String>) -> anyhow::Result<usize> {
    let ids = container_ids(daemon).await?;
    let list = request(ListRequest { filters: daemon.owner_filters() });
    let leases = daemon.leases().list(list).await.answer("listing leases")?.leases;
    let found = ids.len() + leases.len();

    // A task that resists loses its shim next, and is tried again with its record.
    let stop = |id: String| async move {
        let _ = within(STOP_TIMEOUT, task::remove_task(daemon, &id)).await;
    };
    stream::iter(ids.clone()).for_each_concurrent(REMOVALS_AT_ONCE, stop).await;

    // Clear strays before the records go, since only the records would lead another sweep to them.
    seen.extend(ids.clone());
    let suspects = seen.clone();
    blocking(move || strays::clear(&suspects)).await?;

    let removals = stream::iter(ids).map(|id| async move { task::remove(daemon, &id).await });
    let mut results: Vec<_> = removals.buffer_unordered(REMOVALS_AT_ONCE).collect().await;
    for lease in leases {
        results.push(Lease { daemon, id: lease.id }.release().await);
    }
    results.into_iter().collect::<anyhow::Result<()>>().map(|()| found)
}

/// Lists the owner's containers. It uses a stream, as each record holds a whole specification, and
/// many would not fit in one message.
async fn container_ids(daemon: &Daemon) -> anyhow::Result<Vec<String>> {
    let doing = "listing containers";
    let list = request(ListContainersRequest { filters: daemon.owner_filters() });
    let mut records = daemon.containers().list_stream(list).await.answer(doing)?;
    let mut ids = Vec::new();
    while let Some(record) = records.message().await.map_err(|status| refusal(doing, &status))? {
        ids.extend(record.container.map(|container| container.id));
    }
    Ok(ids)
}
