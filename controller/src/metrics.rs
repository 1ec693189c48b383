//! The controller's own Prometheus metrics.

use prometheus::{IntCounterVec, IntGauge, Opts, Registry};

pub(crate) struct Metrics {
    pub registry: Registry,
    pub repartitions: IntCounterVec,
    pub measuring: IntGauge,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("levada".into()), None)?;
        let options =
            Opts::new("repartitions_total", "New plans for a version that already had one");
        let repartitions = IntCounterVec::new(options, &["workflow", "reason"])?;
        let measuring =
            IntGauge::new("measurements_up", "1 if the controller can read every agent's metrics")?;
        registry.register(Box::new(repartitions.clone()))?;
        registry.register(Box::new(measuring.clone()))?;
        Ok(Self { registry, repartitions, measuring })
    }
}
