//! Builds the agent's parts, and joins them up.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use levada_net::link;
use levada_net::tls::{Admit, Credentials, Pin};
use levada_proto::cluster::{Cluster, url};
use levada_proto::control::Membership;
use levada_runtime::Runtime;
use levada_system::stored;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::catalog::Catalog;
use crate::control::{
    ControllerHandle, Follower, Handed, Link, Saved, Versions, next_boot, take_keys_over,
};
use crate::disk::Disk;
use crate::home::{Home, Node};
use crate::instances::{self, Instances, Packages, Room, Site};
use crate::memory::Warden;
use crate::metrics::Metrics;
use crate::peers::{self, Peers};
use crate::rates::Rates;
use crate::recorder::Recorder;
use crate::scheduler::{self, Input, Scheduler};
use crate::schedules::{Schedules, Timetables};
use crate::secrets::Secrets;
use crate::store::{self, Quota, Remote, Store, Tier};
use crate::{Error, Life, Options, host, http, journal};

/// How long a daemon waits for its goodbyes to be sent.
const GOODBYE: Duration = Duration::from_millis(200);

const LEAVE_POLL: Duration = Duration::from_millis(50);

/// Inputs on the heap may take one part in this many of the node's memory.
const INPUT_SHARE: u64 = 16;
/// The same for one output or recorded value, of which a few may be on the heap at once.
const KEPT_SHARE: u64 = 8;
const MAX_KEPT_BYTES: u64 = 2 << 30;
/// The same for idempotency keys, and about what each takes.
const KEYS_SHARE: u64 = 8;
const KEY_BYTES: u64 = 1 << 10;

pub(crate) struct Agent {
    link: Link,
    follower: Follower,
    from_disk: Option<Cluster>,
    scheduling: JoinHandle<()>,
    store: Arc<Store>,
    recorder: Arc<Recorder>,
    http: Serving,
    stop_timeout: Duration,
    _lock: std::fs::File,
}

struct Serving {
    task: JoinHandle<()>,
    closing: CancellationToken,
}

impl Agent {
    pub async fn start(options: Options) -> Result<Self, Error> {
        let Options {
            life,
            data_dir,
            kept_dir,
            listen,
            advertise,
            allowance,
            runs,
            certificate,
            mut runtime,
        } = options;
        let lock = stored::lock(&data_dir)?;
        host::raise_priority();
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
        let (address, boot) = (address(controller)?, next_boot(kept_dir.as_deref())?);
        let from_disk = saved.as_ref().map(Saved::cluster).transpose()?.flatten();
        let had_peers = from_disk.as_ref().is_some_and(|cluster| cluster.members.len() > 1);
        let credentials = Credentials::new(identity).map_err(io::Error::other)?;
        credentials.show_also(certificate, address.ip())?;
        let endpoint = link::endpoint(udp, &credentials, Admit::Members)?;
        let sdk_dir = work_dir.join("sdk");
        instances::sdk::unpack(&sdk_dir).map_err(stored::at("write", &sdk_dir))?;

        let (metrics, disk) = (Metrics::new(), Disk::start("store")?);
        let journal = match &kept_dir {
            Some(dir) => {
                Some(journal::open(dir, runs.salvage_journal, metrics.journal_syncs.clone()).await?)
            }
            None => None,
        };
        let limits = runs.step_log_limits();
        let recorder =
            Recorder::start(kept_dir.as_deref(), &limits, &runs.traces, name, saved.is_some())?;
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
        let (controller, handed) = (ControllerHandle::default(), Handed::default());
        let (scheduler, inbox) = scheduler::Handle::new();
        let (publish, catalog) =
            watch::channel(Arc::new(Catalog { closed: Catalog::STARTING, ..Catalog::default() }));
        let (in_force, cluster) = watch::channel(Arc::new(from_disk.clone().unwrap_or_default()));
        let warden = Warden::start(quota.clone(), allowance.reclaim_after, allowance.no_probes)?;
        tokio::spawn(warden.clone().tend_forever());
        let peer_routes = Arc::default();
        let peers = Peers::start(peers::Ends {
            node,
            endpoint: endpoint.clone(),
            catalog: catalog.clone(),
            scheduler: scheduler.clone(),
            metrics: metrics.clone(),
            routes: Arc::clone(&peer_routes),
        });
        let rates = Arc::new(Rates::new(node, cluster.clone(), peers.clone()));
        let secrets_file = saved.as_ref().map(|_| data_dir.join("secrets.json"));
        let timetables = Timetables::open(kept_dir.as_ref().map(|dir| dir.join("schedules.json")))?;
        let (kept_dir, reports) = (kept_dir.unwrap_or(data_dir), scheduler.clone());
        let polling = scheduler::Polling::default();
        let site = Arc::new(Site {
            runtime: Runtime::connect(runtime).await?,
            warden: warden.clone(),
            secrets: Secrets::open(
                secrets_file,
                &identity.key,
                controller.clone(),
                cluster.clone(),
            )?,
            rates: rates.clone(),
            recorder: recorder.clone(),
            packages: Packages::open(kept_dir.join("packages")),
            polling: polling.clone(),
            node_name: name.clone(),
            sdk_dir,
            instances_dir: work_dir.join("instances"),
            report: Box::new(move |id, report| reports.tell(Input::Instance(id, report))),
        });
        let parts = scheduler::Parts {
            polling,
            own_handle: scheduler.clone(),
            instances: Instances::new(
                site.clone(),
                Room { slots: capacity.slots, memory_bytes: budget.instance_bytes },
            ),
            peers: peers.clone(),
            store: store.clone(),
            metrics: metrics.clone(),
            recorder: recorder.clone(),
            catalog: publish,
            draining: watch::Sender::default(),
        };
        let dirs = [kept_dir.join("packs"), work_dir.join("versions")];
        let versions =
            Versions::new(site, store.clone(), metrics.clone(), controller.clone(), dirs);
        let home = Home::open(
            Node {
                scheduler: scheduler.clone(),
                versions: versions.handle(),
                catalog: catalog.clone(),
                cluster: cluster.clone(),
                recorder: recorder.clone(),
            },
            journal,
            levada_home::Options {
                node,
                boot,
                max_runs: runs.max_runs(),
                max_value_bytes: (capacity.memory_bytes / KEPT_SHARE).min(MAX_KEPT_BYTES),
                max_keys: (capacity.memory_bytes / KEYS_SHARE / KEY_BYTES) as usize,
                retention: runs.retention(),
                former_leases: if had_peers { levada_engine::LEASE } else { Duration::ZERO },
            },
        )?;
        tokio::spawn(take_keys_over(
            node,
            cluster.clone(),
            peers.clone(),
            home.clone(),
            timetables.clone(),
            handed.clone(),
        ));
        let heard = watch::Sender::default();
        let follower = Follower {
            node,
            saved: saved.clone(),
            versions,
            home: home.clone(),
            peers: peers.clone(),
            scheduler: scheduler.clone(),
            heard: heard.subscribe(),
            in_force,
            draining: parts.draining.subscribe(),
            report: watch::Sender::default(),
        };
        let closing = CancellationToken::new();
        let api = Arc::new(http::Api {
            node,
            cluster,
            catalog,
            scheduler,
            controller: controller.clone(),
            peers,
            home: home.clone(),
            handed: handed.clone(),
            timetables,
            inputs: http::Budget::new(capacity.memory_bytes / INPUT_SHARE),
            rates,
            warden,
            recorder: recorder.clone(),
            metrics: metrics.clone(),
            closing: closing.clone(),
        });
        if api.timetables.is_on_disk() {
            tokio::spawn(Schedules::new(api.clone()).fire_forever());
        }
        let (routes, for_peers) = api.routes();
        _ = peer_routes.set(for_peers);
        let scheduling = tokio::spawn(Scheduler::new(node, boot, parts).run(inbox));
        let task = tokio::spawn(levada_api::serve(
            tokio::net::TcpListener::from_std(tcp)?,
            credentials.clone(),
            routes,
            closing.clone(),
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
            home,
            versions: follower.versions.handle(),
            handed,
            cluster: heard,
            in_force: follower.in_force.subscribe(),
            report,
            handle: controller,
        };
        Ok(Self {
            link,
            follower,
            from_disk,
            scheduling,
            store,
            recorder,
            http: Serving { task, closing },
            stop_timeout: runs.stop_timeout(),
            _lock: lock,
        })
    }

    pub async fn serve(self, mut stop: impl AsyncFnMut()) -> Result<(), Error> {
        let Self {
            link,
            follower,
            from_disk,
            mut scheduling,
            store,
            recorder,
            http,
            stop_timeout,
            _lock,
        } = self;
        let (endpoint, scheduler, is_daemon) =
            (link.endpoint.clone(), follower.scheduler.clone(), link.saved.is_some());
        let (home, controller, report) =
            (link.home.clone(), link.handle.clone(), follower.report.clone());
        let stopped = async {
            stop().await;
            if is_daemon {
                report.send_modify(|report| report.leaving = true);
                tokio::select! {
                    () = finish_work(&scheduler, &home, http, stop_timeout) => {}
                    () = stop() => {}
                }
            }
        };
        let outcome = tokio::select! {
            biased;
            () = stopped => Ok(()),
            refusal = link.keep() => Err(refusal),
            never = follower.follow(from_disk) => match never {},
            Err(panic) = &mut scheduling => std::panic::resume_unwind(panic.into_panic()),
        };
        // Before any wait: the controller would take the end of the link's streams for a fault.
        if is_daemon {
            controller.say_goodbye();
        }
        scheduler.tell(Input::Stop);
        _ = scheduling.await;
        tokio::join!(store.finish(), recorder.finish());
        endpoint.close(0u32.into(), b"");
        if is_daemon {
            _ = tokio::time::timeout(GOODBYE, endpoint.wait_idle()).await;
        }
        outcome
    }
}

async fn finish_work(
    scheduler: &scheduler::Handle,
    home: &Home,
    http: Serving,
    patience: Duration,
) {
    tracing::info!("finishing its work, for up to {patience:?}; another signal stops it at once");
    let finish = async {
        loop {
            let is_done = scheduler.leave().await && !home.is_busy();
            // After the last run too, whose answer may be on its way to a peer.
            tokio::time::sleep(LEAVE_POLL).await;
            if is_done {
                break;
            }
        }
        http.closing.cancel();
        _ = http.task.await;
    };
    if tokio::time::timeout(patience, finish).await.is_err() {
        tracing::warn!("stopping with work under way, which will be recovered");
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
