//! The second part of a start: builds each part of the agent, and gives it the handles that it
//! needs.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use levada_api::ClusterView;
use levada_database::Client;
use levada_dispatch::Capacity;
use levada_instance::{InstanceContext, LogSink, Packages, sdk};
use levada_memory::MemoryManager;
use levada_proto::cluster::url;
use levada_proto::control::DatabaseAddress;
use levada_runtime::Runtime;
use levada_store::{Disk, Quota, Remote, Store, Tier};
use levada_system::stored;
use tokio::sync::{SetOnce, watch};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::node::Node;
use crate::admission::Admission;
use crate::audit::AuditOutbox;
use crate::cluster::{Link, MovingIn, Reconciler, Reporter, take_keys_over};
use crate::controller::ControllerHandle;
use crate::database::DatabaseHandle;
use crate::driver::{Outlets, Threads};
use crate::error::Error;
use crate::home::{Home, HomeHost};
use crate::observe::{Metrics, Recorder};
use crate::packs::Packs;
use crate::peers::{LinkContext, Peers};
use crate::rates::Rates;
use crate::secrets::SecretCache;
use crate::shards::{Opened, Shards};
use crate::triggers::{Schedules, SchedulesHandle, Timetables};
use crate::version::{ServingView, Version};
use crate::versions::{Loader, Versions, VersionsHandle};
use crate::{host, http, journal};

/// Inputs on the heap may take one part in this many of the node's memory.
const INPUT_SHARE: u64 = 16;
/// One output or recorded value may take one part in this many of the node's memory. A few of them
/// may be on the heap at once.
const KEPT_SHARE: u64 = 8;
const MAX_KEPT_BYTES: u64 = 2 << 30;
/// Idempotency keys may take one part in this many of the node's memory, at about `KEY_BYTES` each.
const KEYS_SHARE: u64 = 8;
const KEY_BYTES: u64 = 1 << 10;

/// The parts that the agent's main task runs or stops.
pub(super) struct Parts {
    pub link: Link,
    pub reconciler: Reconciler,
    pub drivers: JoinHandle<()>,
    pub threads: Threads,
    pub http: JoinHandle<()>,
    pub readiness: Arc<http::Readiness>,
    /// Makes the HTTP server answer the clients that are waiting, and then end.
    pub closing: CancellationToken,
    pub store: Store,
    pub recorder: Arc<Recorder>,
}

/// The handles that parts pick from while they are built.
struct Builder<'a> {
    node: &'a Node,
    cluster: ClusterView,
    serving: ServingView,
    controller: ControllerHandle,
    shards: Shards,
    metrics: Arc<Metrics>,
    recorder: Arc<Recorder>,
    database: DatabaseHandle,
}

impl Parts {
    pub async fn start(node: &Node, listener: TcpListener) -> Result<Self, Error> {
        let in_force = watch::Sender::new(node.saved_cluster.clone().unwrap_or_default());
        let (serving, described) = (watch::Sender::default(), watch::Sender::default());
        let (draining, report) = (watch::Sender::default(), watch::Sender::default());
        let (builder, opened) = Builder::new(node, in_force.subscribe(), serving.subscribe())?;
        let Builder { metrics, recorder, controller, shards, .. } = &builder;

        let (quota, store) = builder.store()?;
        let instances = builder.instance_context(&quota).await?;
        _ = recorder.secrets.set(instances.secrets.clone());
        let (peers, peer_routes) = builder.peers();
        let versions = builder.versions(&instances, &store, &peers);
        let home = builder.home(versions.handle(), peers.clone(), store.clone()).await?;
        let rates = Arc::new(Rates::new(
            node.id(),
            in_force.subscribe(),
            peers.clone(),
            builder.database.clone(),
        ));
        let admission = builder.admission(&home);
        let (timetables, schedules) = builder.start_schedules(&admission, &peers)?;
        let offered = builder.start_moving_in(&home, &timetables)?;

        let audit_file = node.kept_dir.as_ref().map(|dir| dir.join("audit.json"));
        let audit = AuditOutbox::start(audit_file, controller.clone())?;
        let closing = CancellationToken::new();
        let (starter, records, monitoring) =
            builder.http(&admission, &peers, &instances.memory, audit.clone(), &closing);
        let readiness = monitoring.readiness.clone();
        let nodes = starter.nodes.clone();
        let scheduling = Arc::new(http::Scheduling {
            admission: admission.clone(),
            nodes,
            timetables,
            schedules,
            history_age: node.runs.retention().age,
            audit,
        });
        let api = http::Api { starter, records, monitoring, scheduling, rates: rates.clone() };
        let (routes, for_peers) = api.routes();
        _ = peer_routes.set(for_peers.merge(versions.packs().routes()));
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let http = tokio::spawn(levada_api::serve(
            listener,
            node.credentials.clone(),
            routes,
            closing.clone(),
        ));

        let reporter = Reporter {
            capacity: node.capacity,
            offer: node.offer.clone(),
            shards: shards.clone(),
            runtime: instances.runtime.clone(),
            quota,
            metrics: metrics.clone(),
            home: home.clone(),
            versions: versions.handle(),
            handovers: admission.handovers.clone(),
            report: report.subscribe(),
        };
        let reconciler = Reconciler {
            saved: node.saved.clone(),
            offer: node.offer.clone(),
            versions,
            home,
            peers: peers.clone(),
            shards: shards.clone(),
            described: described.subscribe(),
            draining: draining.subscribe(),
            in_force,
            serving,
            report,
        };
        let link = Link {
            endpoint: node.endpoint.clone(),
            credentials: node.credentials.clone(),
            membership: node.membership.clone(),
            saved: node.saved.clone(),
            address: node.address,
            reporter,
            cluster: described,
            in_force: builder.cluster.clone(),
            handle: controller.clone(),
            database: builder.database.clone(),
            offered,
        };
        let (recorder, evaluations) = (recorder.clone(), Default::default());
        let (cores, shard_runs) = (node.capacity.cores, metrics.shard_runs.clone());
        let outlets =
            Outlets { instances, peers, rates, recorder, draining, evaluations, cores, shard_runs };
        let threads = Threads::start(node.allowance.threads(cores), metrics.longest_pause.clone())?;
        let drivers = tokio::spawn(threads.drive(shards.clone(), opened, outlets));
        if node.saved.is_some() {
            tracing::info!("node {} is at {}", node.membership.name, url(node.address));
        }
        Ok(Self {
            link,
            reconciler,
            drivers,
            threads,
            http,
            readiness,
            closing,
            store,
            recorder: builder.recorder,
        })
    }
}

fn new_router(node: &Node) -> levada_shard::Router<Version> {
    let capacity = Capacity {
        slots: node.capacity.slots,
        memory_bytes: node.budget.instance_bytes,
        cores: node.capacity.cores,
    };
    levada_shard::Router::new(node.id(), node.boot, capacity, node.offer.clone())
}

impl<'a> Builder<'a> {
    fn new(
        node: &'a Node,
        cluster: ClusterView,
        serving: ServingView,
    ) -> Result<(Self, Opened), Error> {
        let Node { kept_dir, runs, membership, .. } = node;
        let recorder = Recorder::start(
            kept_dir.as_deref(),
            &runs.step_log_limits(),
            &runs.traces,
            &membership.name,
        )?;
        let (controller, metrics) = (ControllerHandle::default(), Metrics::new());
        let (shards, opened) = Shards::open(
            new_router(node),
            node.allowance.threads(node.capacity.cores),
            recorder.origin,
        );
        let builder = Self {
            node,
            cluster,
            serving,
            controller,
            shards,
            metrics,
            recorder,
            database: DatabaseHandle::default(),
        };
        Ok((builder, opened))
    }

    fn store(&self) -> Result<(Arc<Quota>, Store), Error> {
        let (node @ Node { budget, allowance, .. }, metrics) = (self.node, &self.metrics);
        let disk = Disk::start("store")?;
        metrics.io_uring.set(disk.uses_io_uring().into());
        let gauges = [&metrics.store_quota_bytes, &metrics.reclaimed_bytes, &metrics.gained_bytes]
            .map(Clone::clone);
        let quota = Arc::new(Quota::new(budget.floor_bytes, budget.reserve_bytes, gauges));
        let open_remote = |url| {
            let owner = format!("{}-{}", node.runtime.owner, node.id().0);
            Remote::open(url, &owner, node.boot, metrics.store_bytes[Tier::Remote as usize].clone())
        };
        let remote = allowance.remote_store.as_deref().map(open_remote).transpose()?;
        let options = levada_store::Options {
            quota: quota.clone(),
            max_buffers: host::max_buffers(),
            disk,
            spill_dir: node.work_dir(),
            max_spilled_bytes: allowance.spill_limit_bytes.unwrap_or(u64::MAX),
            live_bytes: metrics.store_bytes.clone(),
        };
        Ok((quota, Store::start(options, remote)))
    }

    async fn instance_context(&self, quota: &Arc<Quota>) -> Result<Arc<InstanceContext>, Error> {
        let node @ Node { membership, allowance, .. } = self.node;
        let sdk_dir = node.work_dir().join("sdk");
        sdk::unpack(&sdk_dir).map_err(stored::at("write", &sdk_dir))?;
        let secrets_file = node.saved.as_ref().map(|_| node.data_dir.join("secrets.json"));
        let (controller, cluster) = (self.controller.clone(), self.cluster.clone());
        Ok(Arc::new(InstanceContext {
            runtime: Arc::new(Runtime::connect(node.runtime.clone()).await?),
            memory: MemoryManager::start(
                quota.clone(),
                node.budget.instance_bytes,
                allowance.reclaim_after,
                allowance.no_probes,
            )?,
            secrets: SecretCache::open(
                secrets_file,
                &membership.identity.key,
                controller,
                cluster,
            )?,
            logs: LogSink {
                step_log: self.recorder.step_log.clone(),
                is_daemon: node.saved.is_some(),
            },
            packages: Packages::open(node.cache_dir("packages"), allowance.package_cache.clone()),
            equipment: allowance.equipment.clone(),
            node_name: membership.name.clone(),
            sdk_dir,
            instances_dir: node.work_dir().join("instances"),
        }))
    }

    fn versions(&self, instances: &Arc<InstanceContext>, store: &Store, peers: &Peers) -> Versions {
        Versions::new(Loader {
            instances: instances.clone(),
            store: store.clone(),
            metrics: self.metrics.clone(),
            packs: Arc::new(Packs {
                dir: self.node.cache_dir("packs"),
                controller: self.controller.clone(),
                database: self.database.clone(),
                peers: peers.clone(),
                fetched: self.metrics.packs_fetched.clone(),
            }),
            folders_dir: self.node.work_dir().join("versions"),
        })
    }

    async fn home(
        &self,
        versions: VersionsHandle,
        peers: Peers,
        store: Store,
    ) -> Result<Arc<Home>, Error> {
        let node @ Node { runs, capacity, .. } = self.node;
        let syncs = self.metrics.journal_syncs.clone();
        let journal = match &node.kept_dir {
            Some(dir) => Some(journal::open(dir, runs.salvage_journal, syncs).await?),
            None => None,
        };
        let host = HomeHost {
            shards: self.shards.clone(),
            versions,
            store,
            serving: self.serving.clone(),
            cluster: self.cluster.clone(),
            peers,
            recorder: self.recorder.clone(),
            metrics: self.metrics.clone(),
        };
        let client = node.database_file().load()?.as_ref().map(Client::new).transpose()?;
        let database = client.map(|client| self.database.set(client, runs.retention().age));
        let had_peers = node.saved_cluster.as_ref().is_some_and(|saved| saved.members.len() > 1);
        let options = levada_home::Options {
            node: node.id(),
            boot: node.boot,
            max_runs: runs.max_runs(),
            max_value_bytes: (capacity.memory_bytes / KEPT_SHARE).min(MAX_KEPT_BYTES),
            max_keys: (capacity.memory_bytes / KEYS_SHARE / KEY_BYTES) as usize,
            retention: runs.retention(),
            former_leases: if had_peers { levada_engine::LEASE } else { Duration::ZERO },
            move_patience: runs.stop_timeout(),
        };
        Ok(Home::open(host, journal, database, options)?)
    }

    /// Starts the task that takes up a database, and returns where to send that one's address.
    fn start_moving_in(
        &self,
        home: &Arc<Home>,
        timetables: &Arc<Timetables>,
    ) -> Result<watch::Sender<Option<DatabaseAddress>>, Error> {
        let (node, file) = (self.node, Arc::new(self.node.database_file()));
        let offered = watch::Sender::new(file.load()?);
        let moving_in = MovingIn {
            node: node.id(),
            cluster: self.cluster.clone(),
            offered: offered.subscribe(),
            file,
            database: self.database.clone(),
            home: home.clone(),
            timetables: timetables.clone(),
            packs_dir: node.cache_dir("packs"),
            history_age: node.runs.retention().age,
        };
        tokio::spawn(moving_in.run());
        Ok(offered)
    }

    /// Starts the peers. Also returns the cell for the routes that answer them, which are built
    /// later because they need the peers.
    fn peers(&self) -> (Peers, Arc<SetOnce<Router>>) {
        let routes = Arc::default();
        let peers = Peers::start(LinkContext {
            node: self.node.id(),
            endpoint: self.node.endpoint.clone(),
            serving: self.serving.clone(),
            shards: self.shards.clone(),
            metrics: self.metrics.clone(),
            routes: Arc::clone(&routes),
        });
        (peers, routes)
    }

    fn admission(&self, home: &Arc<Home>) -> Arc<Admission> {
        Arc::new(Admission {
            node: self.node.id(),
            cluster: self.cluster.clone(),
            serving: self.serving.clone(),
            home: home.clone(),
            handovers: Default::default(),
        })
    }

    /// Starts a coordinator's tasks: firing schedules, and taking over from the coordinator before.
    fn start_schedules(
        &self,
        admission: &Arc<Admission>,
        peers: &Peers,
    ) -> Result<(Arc<Timetables>, SchedulesHandle), Error> {
        let file = self.node.kept_dir.as_ref().map(|dir| dir.join("schedules.json"));
        let timetables = Timetables::open(file)?;
        tokio::spawn(take_keys_over(admission.clone(), peers.clone(), timetables.clone()));
        let schedules = timetables.is_on_disk().then(|| {
            let (timetables, recorder) = (timetables.clone(), self.recorder.clone());
            Schedules::new(admission.clone(), timetables, peers.clone(), recorder, &self.metrics)
        });
        Ok((timetables, schedules.map(SchedulesHandle::start).unwrap_or_default()))
    }

    fn http(
        &self,
        admission: &Arc<Admission>,
        peers: &Peers,
        memory: &Arc<MemoryManager>,
        audit: AuditOutbox,
        closing: &CancellationToken,
    ) -> (Arc<http::RunStarter>, Arc<http::Records>, Arc<http::Monitoring>) {
        let Self { node, cluster, controller, shards, metrics, recorder, .. } = self;
        let (home, inputs) =
            (&admission.home, http::InputBudget::new(node.capacity.memory_bytes / INPUT_SHARE));
        let nodes = Arc::new(http::Nodes::new(
            node.id(),
            cluster.clone(),
            peers.clone(),
            controller.clone(),
        ));
        let masks = Arc::new(http::Masks {
            admission: admission.clone(),
            nodes: nodes.clone(),
            recorder: recorder.clone(),
        });
        let runs = Arc::new(http::Runs {
            home: home.clone(),
            inputs,
            masks: masks.clone(),
            audit,
            closing: closing.clone(),
        });
        let starter = http::RunStarter {
            admission: admission.clone(),
            runs,
            nodes: nodes.clone(),
            recorder: recorder.clone(),
        };
        let records = http::Records {
            home: home.clone(),
            nodes: nodes.clone(),
            recorder: recorder.clone(),
            masks,
            shards: shards.clone(),
        };
        let monitoring = http::Monitoring {
            admission: admission.clone(),
            nodes,
            memory: memory.clone(),
            readiness: Arc::default(),
            metrics: metrics.clone(),
            shards: shards.clone(),
        };
        (starter.into(), records.into(), monitoring.into())
    }
}
