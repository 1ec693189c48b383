//! Fires the schedules of the workflows whose coordinator is this node.
//!
//! A firing's run has the firing's instant in its key. So if the agent crashes after it has started
//! the run and before it has saved the timetable, the firing starts no second run.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use levada_home::database::Lookup;
use levada_home::{Key, Refusal};
use levada_workflow::{Overlap, Schedule};

use super::handover;
use super::sharing::{SharedTables, is_replaced};
use super::timetable::{Skipped, Timetable};
use super::timetables::{Name, Timetables};
use crate::admission::{Admission, NewRun, Rejection};
use crate::observe::Recorder;
use crate::peers::Peers;
use crate::version::{Deployed, Serving};

/// The prefix of firings' idempotency keys. Clients cannot use such keys.
pub(crate) const KEY_PREFIX: &str = "schedule:";

/// How often the schedules are looked at while a firing waits. Otherwise it is once a second.
const BACKLOG_POLL: Duration = Duration::from_millis(50);

pub(crate) struct Schedules {
    admission: Arc<Admission>,
    timetables: Arc<Timetables>,
    peers: Peers,
    recorder: Arc<Recorder>,
    /// For each workflow, the time since which this node has been able to fire its schedules.
    awake_since: BTreeMap<String, i64>,
    last_look: i64,
    shared: SharedTables,
}

impl Schedules {
    pub fn new(
        admission: Arc<Admission>,
        timetables: Arc<Timetables>,
        peers: Peers,
        recorder: Arc<Recorder>,
    ) -> Self {
        Self {
            admission,
            timetables,
            peers,
            recorder,
            awake_since: BTreeMap::new(),
            last_look: 0,
            shared: SharedTables::default(),
        }
    }

    pub async fn fire_forever(mut self) {
        loop {
            let is_behind = self.fire_due().await.inspect_err(|error| tracing::debug!("{error}"));
            let is_behind = is_behind.unwrap_or(false);
            if let Err(error) = self.save().await {
                tracing::debug!("{error}");
            }
            let into_second =
                SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_nanos();
            let pause = Duration::from_secs(1) - Duration::from_nanos(into_second.into());
            tokio::time::sleep(if is_behind { pause.min(BACKLOG_POLL) } else { pause }).await;
        }
    }

    async fn save(&mut self) -> io::Result<()> {
        let on_disk = self.timetables.save().await;
        let Some(database) = self.admission.home.database() else { return on_disk };
        self.shared.save(&database.client, &self.timetables).await
    }

    /// Fires what is due. Returns true if some firing is still waiting to start its run.
    async fn fire_due(&mut self) -> io::Result<bool> {
        let (Serving { catalog, closed }, cluster) =
            (self.admission.serving.borrow().clone(), self.admission.cluster.borrow().clone());
        if closed.is_some() {
            self.awake_since.clear();
            return Ok(false);
        }
        let (home, node) = (self.admission.home.clone(), self.admission.node);
        home.database_trouble().map_or(Ok(()), |why| Err(io::Error::other(why)))?;
        if let Some(database) = home.database() {
            self.shared.load(&database.client, &self.timetables, &cluster, node).await?;
        }
        self.forget_unneeded();
        let (now, mut awake, mut is_behind) = (seconds(SystemTime::now()), BTreeMap::new(), false);
        for (workflow, coordinator) in cluster
            .coordinators
            .iter()
            .filter(|(_, coordinator)| coordinator.node == self.admission.node)
        {
            let Some(deployed) = catalog
                .active
                .get(workflow)
                .filter(|_| self.admission.check_coordinator(workflow).is_ok())
            else {
                // The workflow is not loaded yet, or its handover is not complete.
                continue;
            };
            // A firing that falls into a takeover is only late.
            let woke_at = if home.database().is_some() { 0 } else { now - 1 };
            let awake_since = self.awake_since.get(workflow).copied().unwrap_or(woke_at);
            awake.insert(workflow.clone(), awake_since);
            for schedule in &deployed.version.workflow.schedules {
                let name = Name { workflow, since: coordinator.since, schedule: &schedule.id };
                let mut table = (self.timetables.get(name))
                    .unwrap_or_else(|| self.first_table(deployed, schedule, coordinator.chosen_at));
                let mut is_running = self.is_running(workflow, schedule, &mut table).await?;
                count(deployed, table.advance(schedule, now, awake_since, is_running));
                while let Some(instant) = table.due(schedule, is_running)
                    && self.may_fire(workflow, coordinator.since).await
                    && self.fire(deployed, schedule, instant).await
                {
                    table.last = table.queue.pop_front();
                    is_running =
                        self.is_running(workflow, schedule, &mut table).await.unwrap_or(true);
                }
                is_behind |= table.is_behind(schedule, now);
                self.timetables.set(name, table);
            }
        }
        (self.awake_since, self.last_look) = (awake, now);
        Ok(is_behind)
    }

    /// Returns false if this node may have been replaced as the coordinator, and not yet heard so.
    async fn may_fire(&self, workflow: &str, since: u64) -> bool {
        let Some(database) = self.admission.home.database() else { return true };
        matches!(is_replaced(&database.client, workflow, since).await, Ok(false))
    }

    /// Keeps the tables of schedules that this node fires, and those that it has yet to hand over.
    fn forget_unneeded(&self) {
        let (catalog, cluster) =
            (self.admission.serving.borrow().catalog.clone(), self.admission.cluster.borrow());
        self.timetables.retain(|Name { workflow, since, schedule }| {
            let coordinator = cluster.coordinators.get(workflow);
            let Some(coordinator) = coordinator.filter(|_| cluster.active(workflow).is_some())
            else {
                return false;
            };
            let may_exist = catalog.active.get(workflow).is_none_or(|deployed| {
                deployed.version.workflow.schedules.iter().any(|known| known.id == schedule)
            });
            let is_own = coordinator.node == self.admission.node && coordinator.since == since;
            may_exist && (is_own || coordinator.from == Some(self.admission.node))
        });
    }

    /// Makes the timetable of a schedule that has none on this node.
    fn first_table(
        &self,
        deployed: &Deployed,
        schedule: &Schedule,
        chosen_at: SystemTime,
    ) -> Timetable {
        let (workflow, deployed_at) =
            (&deployed.deployment.workflow, deployed.deployment.version.deployed_at);
        let last = self
            .admission
            .home
            .last_scheduled(workflow, &key_prefix(schedule))
            .map(|last| last as i64);
        let seen = match self.awake_since.contains_key(workflow) {
            // The previous version has dealt with the firings up to the last look.
            true => self.last_look,
            // The former coordinator has dealt with earlier firings, except perhaps one that was
            // just due.
            false => seconds(deployed_at).max(seconds(chosen_at) - 2),
        };
        Timetable { seen, last, ..Timetable::default() }
    }

    /// Returns true if the schedule's last run is under way, and so holds up the next firing.
    async fn is_running(
        &self,
        workflow: &str,
        schedule: &Schedule,
        table: &mut Timetable,
    ) -> io::Result<bool> {
        let last = table.last.filter(|_| schedule.overlap != Overlap::Allow);
        if let Some(instant) = last.filter(|_| self.admission.home.database().is_some()) {
            let key = &key(schedule, instant);
            let run = self
                .admission
                .home
                .look_up(Lookup::Key { workflow, key })
                .await
                .map_err(io::Error::other)?;
            let is_under_way =
                run.is_some_and(|run| run.head.ended.is_none() && !run.head.is_key_only);
            // The database is not asked again once the run has ended.
            table.last = last.filter(|_| is_under_way);
            return Ok(is_under_way);
        }
        Ok(
            match last.and_then(|last| {
                self.admission.home.with_key(&workflow.into(), &key(schedule, last))
            }) {
                None => false,
                Some(run) if run.home == self.admission.node => {
                    self.admission.home.is_under_way(run)
                }
                Some(run) => {
                    let is_under_way = handover::is_under_way(&self.peers, run).await;
                    // The former coordinator is not asked again once the run has ended.
                    table.last = last.filter(|_| is_under_way);
                    is_under_way
                }
            },
        )
    }

    /// Starts the run of one firing. Returns false if that must be tried again.
    async fn fire(
        &self,
        Deployed { version, deployment }: &Deployed,
        schedule: &Schedule,
        instant: i64,
    ) -> bool {
        // A newer version may have another schedule.
        let active = self.admission.active(&deployment.workflow);
        if !active.is_ok_and(|active| Arc::ptr_eq(&active.version, version)) {
            return false;
        }
        let run = NewRun {
            key: Some(Key::without_input(key(schedule, instant))),
            scheduled_at: Some(instant as u64),
            ..NewRun::new(schedule.input.clone(), self.recorder.traces.begin(None))
        };
        match self.admission.admit(&deployment.workflow, run).await {
            Ok(run) => run.wait_until_durable().await.is_ok(),
            Err(Rejection::Refused(Refusal::KeyElsewhere(_) | Refusal::KeyOnly(..))) => true,
            Err(_) => false,
        }
    }
}

fn count(deployed: &Deployed, skipped: Skipped) {
    // Adding zero makes the series, so that Prometheus sees the first increase.
    for (reason, count) in skipped.by_reason() {
        deployed.version.metrics.skipped_firings(reason).inc_by(count);
    }
    if let missed @ 1.. = skipped.missed {
        let workflow = &deployed.deployment.workflow;
        tracing::warn!(workflow, "skipped {missed} firing(s) of a schedule that were missed");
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
