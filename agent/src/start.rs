//! Builds the agent's parts, and joins them up.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use levada_proto::cluster::{Cluster, url};
use levada_proto::control::Membership;
use levada_proto::tls::{Admit, Credentials, Pin};
use levada_proto::{link, stored};
use levada_runtime::Runtime;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::catalog::Catalog;
use crate::control::{ControllerHandle, Follower, Link, Saved, Versions, next_boot};
use crate::disk::Disk;
use crate::history::History;
use crate::instances::{self, Instances, Room, Site};
use crate::memory::Warden;
use crate::metrics::Metrics;
use crate::peers::{self, Peers};
use crate::scheduler::{self, Input, Scheduler};
use crate::store::{self, Quota, Remote, Store, Tier};
use crate::{Error, Life, Options, host, http};

/// How long a daemon waits for its goodbyes to be sent.
const GOODBYE: Duration = Duration::from_millis(200);

pub(crate) struct Agent {
    link: Link,
    follower: Follower,
    from_disk: Option<Cluster>,
    scheduling: JoinHandle<()>,
    store: Arc<Store>,
    _lock: std::fs::File,
}

impl Agent {
    pub async fn start(options: Options, disk: Disk) -> Result<Self, Error> {
        let Options { life, data_dir, listen, advertise, allowance, mut runtime } = options;
        let lock = stored::lock(&data_dir)?;
        let (tcp, udp) = link::bind(listen)?;
        let listen = tcp.local_addr()?;
        let address = |controller| link::advertised(listen, advertise, Some(controller));
        let ((capacity, budget), work_dir) = (allowance.divide()?, data_dir.join("work"));
        let (membership, saved) = match life {
            Life::Local(membership) => (membership, None),
            Life::Daemon(joining) => {
                // Before it joins, so that a node that can run nothing never becomes a member.
                Runtime::connect(runtime.clone()).await?;
                let saved = Saved(data_dir.clone());
                let membership = joining.membership(&saved, address, capacity).await?;
                runtime.owner =
                    format!("{}-{}", Pin::of(&membership.identity.root), membership.node.0);
                clear_former_life(&runtime, &work_dir).await?;
                (membership, Some(saved))
            }
        };
        let Membership { node, ref name, ref identity, controller, .. } = membership;
        let (address, boot) =
            (address(controller)?, next_boot(saved.as_ref().map(|saved| &*saved.0))?);
        let from_disk = saved.as_ref().map(Saved::cluster).transpose()?.flatten();
        let credentials = Credentials::new(identity).map_err(io::Error::other)?;
        let endpoint = link::endpoint(udp, &credentials, Admit::Members)?;
        let sdk_dir = work_dir.join("sdk");
        instances::sdk::unpack(&sdk_dir).map_err(stored::at("write", &sdk_dir))?;

        let metrics = Metrics::new();
        metrics.io_uring.set(disk.uses_io_uring().into());
        let gauges = [metrics.store_quota_bytes.clone(), metrics.reclaimed_bytes.clone()];
        let quota = Arc::new(Quota::new(budget.floor_bytes, budget.reserve_bytes, gauges));
        let remote_bytes = &metrics.store_bytes[Tier::Remote as usize];
        let open_remote = |url| {
            Remote::open(url, &format!("{}-{}", runtime.owner, node.0), boot, remote_bytes.clone())
        };
        let store = Store::start(store::Options {
            quota: quota.clone(),
            max_buffers: host::max_buffers(),
            disk,
            spill_dir: work_dir.clone(),
            max_spilled_bytes: allowance.spill_limit_bytes.unwrap_or(u64::MAX),
            remote: allowance.remote_store.as_deref().map(open_remote).transpose()?,
            live_bytes: metrics.store_bytes.clone(),
        });
        let (history, controller) = (Arc::<History>::default(), ControllerHandle::default());
        let (scheduler, inbox) = scheduler::Handle::new();
        let (publish, catalog) =
            watch::channel(Arc::new(Catalog { closed: Catalog::STARTING, ..Catalog::default() }));
        let (in_force, cluster) = watch::channel(Arc::new(from_disk.clone().unwrap_or_default()));
        let warden = Warden::start(quota.clone(), allowance.reclaim_after, allowance.no_probes)?;
        tokio::spawn(warden.clone().tend_forever());
        let reports = scheduler.clone();
        let site = Arc::new(Site {
            runtime: Runtime::connect(runtime).await?,
            warden,
            node_name: name.clone(),
            sdk_dir,
            instances_dir: work_dir.join("instances"),
            report: Box::new(move |id, report| reports.tell(Input::Instance(id, report))),
        });
        let peers = Peers::start(peers::Ends {
            node,
            endpoint: endpoint.clone(),
            catalog: catalog.clone(),
            scheduler: scheduler.clone(),
            metrics: metrics.clone(),
        });
        let parts = scheduler::Parts {
            own_handle: scheduler.clone(),
            instances: Instances::new(
                site.clone(),
                Room { slots: capacity.slots, memory_bytes: budget.instance_bytes },
            ),
            peers: peers.clone(),
            store: store.clone(),
            history: history.clone(),
            metrics: metrics.clone(),
            catalog: publish,
            draining: watch::Sender::default(),
        };
        let dirs = [data_dir.join("packs"), work_dir.join("versions")];
        let heard = watch::Sender::default();
        let follower = Follower {
            node,
            saved: saved.clone(),
            versions: Versions::new(site, store.clone(), metrics.clone(), controller.clone(), dirs),
            peers,
            scheduler: scheduler.clone(),
            heard: heard.subscribe(),
            in_force,
            draining: parts.draining.subscribe(),
            report: watch::Sender::default(),
        };
        let api = http::Api {
            node,
            cluster,
            catalog,
            scheduler,
            controller: controller.clone(),
            history: history.clone(),
            metrics: metrics.clone(),
        };
        let scheduling = tokio::spawn(Scheduler::new(node, boot, parts).run(inbox));
        tokio::spawn(levada_api::serve(
            tokio::net::TcpListener::from_std(tcp)?,
            credentials.clone(),
            api.routes(),
        ));
        if saved.is_some() {
            tracing::info!("node {name} is at {}", url(address));
        }
        let report = follower.report.subscribe();
        let link = Link {
            endpoint,
            credentials,
            membership,
            saved,
            address,
            capacity,
            quota,
            metrics,
            history,
            cluster: heard,
            report,
            handle: controller,
        };
        Ok(Self { link, follower, from_disk, scheduling, store, _lock: lock })
    }

    pub async fn serve(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let Self { link, follower, from_disk, mut scheduling, store, _lock } = self;
        let (endpoint, scheduler, is_daemon) =
            (link.endpoint.clone(), follower.scheduler.clone(), link.saved.is_some());
        let outcome = tokio::select! {
            biased;
            () = stop => Ok(()),
            refusal = link.keep() => Err(refusal),
            never = follower.follow(from_disk) => match never {},
            Err(panic) = &mut scheduling => std::panic::resume_unwind(panic.into_panic()),
        };
        scheduler.tell(Input::Stop);
        _ = scheduling.await;
        store.finish().await;
        endpoint.close(0u32.into(), b"");
        if is_daemon {
            _ = tokio::time::timeout(GOODBYE, endpoint.wait_idle()).await;
        }
        outcome
    }
}

/// A daemon that was killed had no janitor.
async fn clear_former_life(
    runtime: &levada_runtime::Options,
    work_dir: &std::path::Path,
) -> Result<(), Error> {
    levada_runtime::sweep(runtime).await?;
    match std::fs::remove_dir_all(work_dir) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(stored::at("clear", work_dir)(error).into())
        }
        _ => Ok(()),
    }
}
