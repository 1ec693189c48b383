//! The measuring half of the feedback loop: it reads the agents' metrics once a second.

mod counters;
mod source;
mod usage;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use counters::Counters;
pub(crate) use counters::Growth;
use prometheus::IntGauge;
pub use source::Prometheus;
pub(crate) use source::Source;
use tokio::time::MissedTickBehavior;
pub(crate) use usage::Usage;

use crate::handle::ClusterHandle;

const ROUND: Duration = Duration::from_secs(1);

/// How long the source may fail before that is reported.
const WARN_AFTER: Duration = Duration::from_secs(3);

/// What was measured since the last reading.
pub(crate) struct Round {
    pub by_workflow: HashMap<String, Growth>,
    /// The network's speed, or `None` until enough bytes have crossed it.
    pub bytes_per_second: Option<f64>,
}

/// The task that reads the agents' metrics.
pub(crate) struct Meter {
    pub cluster: ClusterHandle,
    pub source: Source,
    pub usage: Arc<Usage>,
    /// The metric that says whether measuring works.
    pub is_up: IntGauge,
}

impl Meter {
    /// Measures for ever, and passes each round on.
    pub async fn run(self, on_round: impl Fn(Round)) {
        let mut counters = Counters::default();
        let mut last_read = Instant::now();
        let mut rounds = tokio::time::interval_at((last_read + ROUND).into(), ROUND);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            rounds.tick().await;
            let agents = (self.cluster.sessions.borrow().iter())
                .filter_map(|(node, session)| Some((*node, session.connection.clone()?)))
                .collect();
            let readings = self.source.read(&self.cluster.current(), agents).await;
            self.is_up.set(readings.is_ok().into());
            if readings.is_ok() || last_read.elapsed() > WARN_AFTER {
                self.report(readings.as_ref().err()).await;
            }
            let Ok(readings) = readings else { continue };
            self.usage.set_gauges(&readings);
            let by_workflow = counters.advance(readings);
            let time = std::mem::replace(&mut last_read, Instant::now()).elapsed();
            self.usage.add_round(&self.cluster.current(), &by_workflow, time);
            on_round(Round { by_workflow, bytes_per_second: counters.bytes_per_second() });
        }
    }

    /// Tells the log and the agents when measuring stops working, or works again.
    async fn report(&self, problem: Option<&String>) {
        if self.cluster.current().measuring_problem.as_ref() == problem {
            return;
        }
        match problem {
            Some(problem) => tracing::warn!("plans stay as they are: {problem}"),
            None => tracing::info!("measurements are back"),
        }
        self.cluster
            .ledger
            .change_unsaved(|cluster| cluster.measuring_problem = problem.cloned())
            .await;
    }
}
