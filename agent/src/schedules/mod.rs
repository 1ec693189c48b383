//! Fires the schedules of the workflows that this node keeps.
//!
//! A firing's run has the firing's instant in its key. So if the agent crashes after it has started the
//! run and before it has saved the timetable, the firing starts no second run.

pub(crate) mod handover;
mod timetable;
mod timetables;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use levada_home::{Key, Refusal, Request};
use levada_workflow::{Overlap, Schedule};
use timetable::{Skipped, Timetable};
use timetables::Name;
pub(crate) use timetables::Timetables;

use crate::catalog::Deployed;
use crate::http::Api;

/// Clients cannot use such keys.
pub(crate) const KEY_PREFIX: &str = "schedule:";

/// How often the schedules are looked at while a firing waits. Otherwise it is once a second.
const BACKLOG_POLL: Duration = Duration::from_millis(50);

pub(crate) struct Schedules {
    api: Arc<Api>,
    /// By workflow, since when this node could fire.
    awake_since: BTreeMap<String, i64>,
    last_look: i64,
}

impl Schedules {
    pub fn new(api: Arc<Api>) -> Self {
        Self { api, awake_since: BTreeMap::new(), last_look: 0 }
    }

    pub async fn fire_forever(mut self) {
        loop {
            let is_behind = self.fire_due().await;
            if let Err(error) = self.api.timetables.save().await {
                tracing::debug!("{error}");
            }
            let into_second =
                SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_nanos();
            let pause = Duration::from_secs(1) - Duration::from_nanos(into_second.into());
            tokio::time::sleep(if is_behind { pause.min(BACKLOG_POLL) } else { pause }).await;
        }
    }

    /// Returns true if some firing is still waiting to start its run.
    async fn fire_due(&mut self) -> bool {
        let (catalog, cluster) =
            (self.api.catalog.borrow().clone(), self.api.cluster.borrow().clone());
        if catalog.closed.is_some() {
            self.awake_since.clear();
            return false;
        }
        self.forget_unneeded();
        let (now, mut awake, mut is_behind) = (seconds(SystemTime::now()), BTreeMap::new(), false);
        for (workflow, coordinator) in
            cluster.coordinators.iter().filter(|(_, coordinator)| coordinator.node == self.api.node)
        {
            let Some(deployed) = catalog
                .active
                .get(workflow)
                .filter(|_| self.api.check_coordinator(workflow).is_ok())
            else {
                // The workflow is not loaded yet, or its handover is not complete.
                continue;
            };
            let awake_since = self.awake_since.get(workflow).copied().unwrap_or(now - 1);
            awake.insert(workflow.clone(), awake_since);
            for schedule in &deployed.version.workflow.schedules {
                let name = Name { workflow, since: coordinator.since, schedule: &schedule.id };
                let mut table = (self.api.timetables.get(name))
                    .unwrap_or_else(|| self.first_table(deployed, schedule, coordinator.chosen_at));
                let mut is_running = self.is_running(workflow, schedule, &mut table).await;
                self.count(workflow, table.advance(schedule, now, awake_since, is_running));
                while let Some(instant) = table.due(schedule, is_running)
                    && self.fire(deployed, schedule, instant).await
                {
                    table.last = table.queue.pop_front();
                    is_running = self.is_running(workflow, schedule, &mut table).await;
                }
                is_behind |= table.is_behind(schedule, now);
                self.api.timetables.set(name, table);
            }
        }
        (self.awake_since, self.last_look) = (awake, now);
        is_behind
    }

    /// Keeps the tables of schedules that this node fires, and those that it has yet to hand over.
    fn forget_unneeded(&self) {
        let (catalog, cluster) = (self.api.catalog.borrow(), self.api.cluster.borrow());
        self.api.timetables.retain(|Name { workflow, since, schedule }| {
            let coordinator = cluster.coordinators.get(workflow);
            let Some(coordinator) = coordinator.filter(|_| cluster.active(workflow).is_some())
            else {
                return false;
            };
            let may_exist = catalog.active.get(workflow).is_none_or(|deployed| {
                deployed.version.workflow.schedules.iter().any(|known| known.id == schedule)
            });
            let is_own = coordinator.node == self.api.node && coordinator.since == since;
            may_exist && (is_own || coordinator.from == Some(self.api.node))
        });
    }

    fn first_table(
        &self,
        deployed: &Deployed,
        schedule: &Schedule,
        chosen_at: SystemTime,
    ) -> Timetable {
        let (workflow, deployed_at) =
            (&deployed.deployment.workflow, deployed.deployment.version.deployed_at);
        let last =
            self.api.home.last_scheduled(workflow, &key_prefix(schedule)).map(|last| last as i64);
        let seen = match self.awake_since.contains_key(workflow) {
            // The version before had the firings up to then.
            true => self.last_look,
            // So had the coordinator before, but perhaps for one that was just due.
            false => seconds(deployed_at).max(seconds(chosen_at) - 2),
        };
        Timetable { seen, last, ..Timetable::default() }
    }

    /// True if the schedule's last run is under way, and so holds up the next firing.
    async fn is_running(&self, workflow: &str, schedule: &Schedule, table: &mut Timetable) -> bool {
        let last = table.last.filter(|_| schedule.overlap != Overlap::Allow);
        match last.and_then(|last| self.api.home.with_key(&workflow.into(), &key(schedule, last))) {
            None => false,
            Some(run) if run.home == self.api.node => self.api.home.is_under_way(run),
            Some(run) => {
                let is_under_way = handover::is_under_way(&self.api.peers, run).await;
                // The former coordinator is not asked again once the run has ended.
                table.last = last.filter(|_| is_under_way);
                is_under_way
            }
        }
    }

    fn count(&self, workflow: &str, skipped: Skipped) {
        // Adding zero makes the series, so that Prometheus sees the first increase.
        for (reason, count) in skipped.by_reason() {
            self.api.metrics.skipped_firings.with_label_values(&[workflow, reason]).inc_by(count);
        }
        if let missed @ 1.. = skipped.missed {
            tracing::warn!(workflow, "skipped {missed} firing(s) of a schedule that were missed");
        }
    }

    /// False if it must be tried again.
    async fn fire(
        &self,
        Deployed { version, deployment }: &Deployed,
        schedule: &Schedule,
        instant: i64,
    ) -> bool {
        if self.api.check_coordinator(&deployment.workflow).is_err() {
            return false;
        }
        let request = Request {
            key: Some(Key { text: key(schedule, instant), digest: [0; 32] }),
            scheduled_at: Some(instant as u64),
            trace: self.api.recorder.traces.begin(None),
            ..Request::new(crate::home::target(version.clone()), schedule.input.clone())
        };
        match self.api.home.accept(request) {
            Ok(run) => run.secure().await.is_ok(),
            Err(refusal) => matches!(refusal, Refusal::KeyElsewhere(_) | Refusal::KeyOnly(..)),
        }
    }
}

fn key_prefix(schedule: &Schedule) -> String {
    format!("{KEY_PREFIX}{}:", schedule.id)
}

fn key(schedule: &Schedule, instant: i64) -> Arc<str> {
    let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(instant as u64));
    format!("{}{time}", key_prefix(schedule)).into()
}

fn seconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64
}
