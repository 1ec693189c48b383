//! The controller's own Prometheus metrics.

use levada_proto::cluster::Cluster;
use prometheus::{IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry};

pub(crate) struct Metrics {
    pub registry: Registry,
    pub repartitions: IntCounterVec,
    pub measuring: IntGauge,
    nodes: IntGaugeVec,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("levada".into()), None)?;
        let options =
            Opts::new("repartitions_total", "New plans for a version that already had one");
        let repartitions = IntCounterVec::new(options, &["workflow", "reason"])?;
        let measuring =
            IntGauge::new("measurements_up", "1 if the controller can read every agent's metrics")?;
        let nodes = IntGaugeVec::new(Opts::new("nodes", "The cluster's members"), &["status"])?;
        registry.register(Box::new(nodes.clone()))?;
        registry.register(Box::new(repartitions.clone()))?;
        registry.register(Box::new(measuring.clone()))?;
        Ok(Self { registry, repartitions, measuring, nodes })
    }

    pub fn count_nodes(&self, cluster: &Cluster) {
        for status in ["up", "draining", "down"] {
            let members = cluster.members.iter().filter(|member| member.status() == status);
            self.nodes.with_label_values(&[status]).set(members.count() as i64);
        }
    }
}
