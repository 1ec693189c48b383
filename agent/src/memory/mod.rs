//! Measures what functions use, takes the rest from their instances' limits, and gives it to the
//! store until they want it back.

mod footprint;
mod gauge;
mod guard;

use std::io;
use std::sync::{Arc, Weak};

pub(crate) use footprint::Footprint;
pub(crate) use gauge::Gauge;
use gauge::Source;
use guard::Guard;
use levada_probes::Probes;
use levada_runtime::Sandbox;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::catalog::Version;
use crate::store::Quota;

const RECLAIM_AFTER: u32 = 20;

pub(crate) struct Warden {
    quota: Arc<Quota>,
    guard: Arc<Guard>,
    /// Loaded for the first instance.
    probes: OnceCell<Option<Probes>>,
    reclaim_after: u32,
    /// Also those with no cgroup, which the guard does not know.
    gauges: Mutex<Vec<Weak<Gauge>>>,
}

impl Warden {
    pub fn start(
        quota: Arc<Quota>,
        reclaim_after: Option<u32>,
        no_probes: bool,
    ) -> io::Result<Arc<Self>> {
        let probes = OnceCell::new_with(no_probes.then_some(None));
        let reclaim_after = reclaim_after.unwrap_or(RECLAIM_AFTER);
        Ok(Arc::new(Self {
            quota,
            guard: Guard::start()?,
            probes,
            reclaim_after,
            gauges: Mutex::default(),
        }))
    }

    pub async fn probes(&self) -> Option<&Probes> {
        let load = async || {
            let loaded = levada_system::blocking(Probes::load).await;
            let (probes, events) =
                loaded.inspect_err(|why| tracing::debug!("no probes: {why}")).ok()?;
            self.guard.listen_to_probes(events).ok().map(|()| probes)
        };
        self.probes.get_or_init(load).await.as_ref()
    }

    /// By the best means that this host allows.
    pub fn measure(
        self: &Arc<Self>,
        version: &Arc<Version>,
        function: usize,
        sandbox: &Sandbox,
    ) -> Arc<Gauge> {
        let source = match sandbox.memory() {
            None => Source::Procfs(sandbox.pid()),
            Some(cgroup) => {
                match self.probes.get().and_then(|probes| probes.as_ref()?.watch(cgroup.id()).ok())
                {
                    Some(watch) => Source::Probes(watch, cgroup),
                    None => Source::Cgroup(cgroup),
                }
            }
        };
        let gauge = Arc::new(Gauge::new(self.clone(), version.clone(), function, source));
        gauge.source.cgroup().inspect(|cgroup| self.guard.add(cgroup.id(), &gauge));
        let mut gauges = self.gauges.lock();
        gauges.retain(|gauge| gauge.strong_count() > 0);
        gauges.push(Arc::downgrade(&gauge));
        gauge
    }

    /// By all instances, now.
    pub async fn used_bytes(&self) -> u64 {
        let gauges = self.gauges.lock().clone();
        let usage = |gauge: &Weak<Gauge>| gauge.upgrade()?.source.usage();
        levada_system::blocking(move || gauges.iter().filter_map(usage).sum()).await
    }

    pub async fn tend_forever(self: Arc<Self>) {
        loop {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            self.guard.gauges().iter().for_each(Gauge::tend);
        }
    }
}
