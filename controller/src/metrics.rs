//! The controller's own Prometheus metrics.

use std::time::{Duration, SystemTime};

use levada_proto::cluster::Cluster;
use prometheus::{IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry};

pub(crate) struct Metrics {
    pub registry: Registry,
    pub repartitions: IntCounterVec,
    pub measuring: IntGauge,
    pub schedule_due_at: IntGaugeVec,
    nodes: IntGaugeVec,
    controllers: IntGaugeVec,
    risks: IntGauge,
    rewound: IntGauge,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = registry(true)?;
        let options =
            Opts::new("repartitions_total", "New plans for a version that already had one");
        let repartitions = IntCounterVec::new(options, &["workflow", "reason"])?;
        let measuring =
            IntGauge::new("measurements_up", "1 if the controller can read every agent's metrics")?;
        let nodes = IntGaugeVec::new(Opts::new("nodes", "The cluster's members"), &["status"])?;
        registry.register(Box::new(nodes.clone()))?;
        registry.register(Box::new(repartitions.clone()))?;
        registry.register(Box::new(measuring.clone()))?;
        let controllers =
            IntGaugeVec::new(Opts::new("controllers", "The cluster's controllers"), &["status"])?;
        let risks = IntGauge::new("database_risks", "Settings that could lose or expose a commit")?;
        let rewound =
            IntGauge::new("database_rewound", "1 if it has lost commits in the last day")?;
        registry.register(Box::new(controllers.clone()))?;
        registry.register(Box::new(risks.clone()))?;
        registry.register(Box::new(rewound.clone()))?;
        let options = Opts::new(
            "schedule_due_timestamp_seconds",
            "The first firing since the coordinator went down",
        );
        let schedule_due_at = IntGaugeVec::new(options, &["workflow"])?;
        registry.register(Box::new(schedule_due_at.clone()))?;
        Ok(Self {
            registry,
            repartitions,
            measuring,
            schedule_due_at,
            nodes,
            controllers,
            risks,
            rewound,
        })
    }

    /// Sets the gauges that follow from the cluster's description.
    pub fn describe(&self, cluster: &Cluster) {
        let database = cluster.database.clone().unwrap_or_default();
        let down = database.controllers.values().filter(|is_up| !**is_up).count();
        for (status, count) in [("up", cluster.controllers().len() - down), ("down", down)] {
            self.controllers.with_label_values(&[status]).set(count as i64);
        }
        self.risks.set(database.risks.len() as i64);
        let is_recent =
            |at: SystemTime| at.elapsed().unwrap_or_default() < Duration::from_secs(24 * 3600);
        self.rewound.set(database.rewound_at.is_some_and(is_recent).into());
        for status in ["up", "draining", "down"] {
            let members = cluster.members.iter().filter(|member| member.status() == status);
            self.nodes.with_label_values(&[status]).set(members.count() as i64);
        }
    }
}

/// Returns the metrics of a controller that does not lead.
pub(crate) fn of_standby() -> prometheus::Result<Registry> {
    registry(false)
}

fn registry(leads: bool) -> prometheus::Result<Registry> {
    let registry = Registry::new_custom(Some("levada".into()), None)?;
    let leader = IntGauge::new("leader", "1 if this controller leads")?;
    leader.set(leads.into());
    registry.register(Box::new(leader)).map(|()| registry)
}
