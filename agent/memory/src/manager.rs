//! Knows every instance's memory on this node, and loads the probes for them.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use levada_probes::Probes;
use levada_runtime::Sandbox;
use levada_store::Quota;
use levada_system::blocking;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::guard::Guard;
use crate::instance::{FunctionMemory, InstanceMemory, Reclaimer};
use crate::ledger::{Booking, Ledger};
use crate::limit::Lending;
use crate::source::Source;

const RECLAIM_AFTER_CALLS: u32 = 20;
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

pub struct MemoryManager {
    ledger: Arc<Ledger>,
    reclaimer: Arc<Reclaimer>,
    /// The probes, which are loaded for the first instance. None inside if they cannot be used.
    probes: OnceCell<Option<Probes>>,
    instances: Mutex<Vec<Weak<InstanceMemory>>>,
}

impl MemoryManager {
    pub fn start(
        quota: Arc<Quota>,
        instance_bytes: u64,
        reclaim_after: Option<u32>,
        no_probes: bool,
    ) -> io::Result<Arc<Self>> {
        let after_calls = reclaim_after.unwrap_or(RECLAIM_AFTER_CALLS);
        let manager = Arc::new(Self {
            ledger: Ledger::new(instance_bytes, quota),
            reclaimer: Arc::new(Reclaimer { guard: Guard::start()?, after_calls }),
            probes: OnceCell::new_with(no_probes.then_some(None)),
            instances: Mutex::default(),
        });
        tokio::spawn(manager.clone().maintain());
        Ok(manager)
    }

    /// Loads the probes, unless that has been tried already.
    pub async fn load_probes(&self) {
        let load = async || {
            let loaded = blocking(Probes::load).await;
            let (probes, events) =
                loaded.inspect_err(|why| tracing::debug!("no probes: {why}")).ok()?;
            self.reclaimer.guard.listen_to_probes(events).ok().map(|()| probes)
        };
        self.probes.get_or_init(load).await;
    }

    /// Books the `memory` of a new instance, as soon as that much is free.
    pub async fn book(&self, full_bytes: u64) -> Arc<Booking> {
        Arc::new(self.ledger.when_freed(|| self.ledger.book(full_bytes)).await)
    }

    /// Begins to measure an instance, by the best means that this host allows.
    pub fn measure(
        &self,
        function: &Arc<FunctionMemory>,
        sandbox: &Sandbox,
        booking: Arc<Booking>,
        lending: Lending,
    ) -> Arc<InstanceMemory> {
        let probes = self.probes.get().and_then(Option::as_ref);
        let source = match sandbox.memory() {
            None => Source::Procfs(sandbox.pid()),
            Some(cgroup) => match probes.and_then(|probes| probes.watch(cgroup.id()).ok()) {
                Some(watch) => Source::Probes(watch, cgroup),
                None => Source::Cgroup(cgroup),
            },
        };
        let (reclaimer, function) = (self.reclaimer.clone(), function.clone());
        let memory = Arc::new(InstanceMemory::new(reclaimer, function, source, booking, lending));
        let mut instances = self.instances.lock();
        instances.retain(|instance| instance.strong_count() > 0);
        instances.push(Arc::downgrade(&memory));
        memory
    }

    /// Returns the memory that all instances use now.
    pub async fn used_bytes(&self) -> u64 {
        let instances = self.instances.lock().clone();
        let usage = |instance: &Weak<InstanceMemory>| instance.upgrade()?.source.usage();
        blocking(move || instances.iter().filter_map(usage).sum()).await
    }

    async fn maintain(self: Arc<Self>) {
        loop {
            tokio::time::sleep(MAINTENANCE_INTERVAL).await;
            let instances = self.instances.lock().clone();
            for instance in instances.iter().filter_map(Weak::upgrade) {
                instance.maintain();
                tokio::task::coop::consume_budget().await;
            }
        }
    }
}
