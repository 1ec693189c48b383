//! Fires the schedules of the workflows whose coordinator is this node.
//!
//! A firing's run has the firing's instant in its key. So if the agent crashes after it has started
//! the run and before it has saved the timetable, the firing starts no second run.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use levada_home::database::Lookup;
use levada_home::{Key, Refusal};
use levada_proto::cluster::instant_of;
use levada_workflow::{Overlap, Schedule};

use super::handover;
use super::keys::{key, key_prefix};
use super::lateness::Lateness;
use super::sharing::{SharedTables, is_replaced};
use super::timetable::{Due, Skipped, Timetable};
use super::timetables::{Name, Tables, Timetables};
use crate::admission::{Admission, NewRun, Rejection};
use crate::observe::{Metrics, Recorder};
use crate::peers::Peers;
use crate::version::{Deployed, Serving};

/// The most runs that one schedule starts in one look, so that it does not hold up the others.
const STARTS_PER_LOOK: usize = 100;

pub(crate) struct Schedules {
    admission: Arc<Admission>,
    timetables: Arc<Timetables>,
    peers: Peers,
    recorder: Arc<Recorder>,
    /// For each workflow, the time since which this node has been able to fire its schedules.
    awake_since: BTreeMap<String, i64>,
    last_look: i64,
    shared: SharedTables,
    lateness: Lateness,
}

/// What came of trying to start a firing's run.
enum Firing {
    Started,
    /// The workflow's `concurrency` has refused it.
    AtLimit,
    /// It must be tried again.
    Deferred,
}

impl Schedules {
    pub fn new(
        admission: Arc<Admission>,
        timetables: Arc<Timetables>,
        peers: Peers,
        recorder: Arc<Recorder>,
        metrics: &Metrics,
    ) -> Self {
        Self {
            admission,
            timetables,
            peers,
            recorder,
            awake_since: BTreeMap::new(),
            last_look: 0,
            shared: SharedTables::default(),
            lateness: Lateness::new(metrics.schedules.due_at.clone()),
        }
    }

    /// Fires what is due, and saves the timetables. Returns true if some firing is still waiting.
    pub(super) async fn look(&mut self) -> bool {
        let is_behind = self.fire_due().await.inspect_err(|error| tracing::debug!("{error}"));
        self.lateness.report(&self.admission, &self.timetables);
        if let Err(error) = self.save().await {
            tracing::debug!("{error}");
        }
        is_behind.unwrap_or(false)
    }

    /// Changes a workflow's timetables, and saves them. If that fails, they stay as they were.
    pub(super) async fn change<T>(
        &mut self,
        workflow: &str,
        change: impl FnOnce(&mut Tables) -> T,
    ) -> io::Result<T> {
        // This makes or fetches the tables of a workflow that has only just come to this node.
        self.fire_due().await?;
        // Nothing is awaited between this check and the change, so a handover cannot miss that.
        let moving = || io::Error::other("its schedules are moving to another node; try again");
        self.admission.check_open().map_err(io::Error::other)?;
        self.admission.check_coordinator(workflow).map_err(|_| moving())?;
        let since =
            self.admission.cluster.borrow().coordinators.get(workflow).ok_or_else(moving)?.since;
        let before = self
            .timetables
            .by_coordinator()
            .remove(&(workflow.to_owned(), since))
            .ok_or_else(moving)?;
        let (mut tables, timetables) = (before.clone(), self.timetables.clone());
        let outcome = change(&mut tables);
        let set = |tables: Tables| {
            for (schedule, table) in tables {
                timetables.set(Name { workflow, since, schedule: &schedule }, table);
            }
        };
        set(tables);
        let saved = match self.save().await {
            Ok(()) if !self.may_fire(workflow, since).await => Err(moving()),
            saved => saved,
        };
        saved.inspect_err(|_| set(before)).map(|()| outcome)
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
        let (now, mut awake, mut is_behind) =
            (instant_of(SystemTime::now()), BTreeMap::new(), false);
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
                let pauses = cluster.pauses_of(workflow);
                let mut skipped = table.advance(schedule, pauses, now, awake_since, is_running);
                let mut is_at_limit = false;
                for _ in 0..STARTS_PER_LOOK {
                    let Some(due) = table.due(schedule, pauses.is_paused(), is_running) else {
                        break;
                    };
                    match self.fire(deployed, schedule, coordinator.since, due).await {
                        Firing::Started => {
                            table.start(due);
                            is_running = self
                                .is_running(workflow, schedule, &mut table)
                                .await
                                .unwrap_or(true);
                        }
                        Firing::AtLimit if !due.is_backfill && !table.is_last_backfilled => {
                            table.queue.pop_front();
                            skipped.concurrency += 1;
                        }
                        // A backfill skips nothing, and has nothing skipped. It tries again in a second.
                        Firing::AtLimit => {
                            is_at_limit = true;
                            break;
                        }
                        Firing::Deferred => break,
                    }
                }
                table.skipped += skipped;
                count(deployed, skipped);
                is_behind |= !pauses.is_paused() && table.is_behind(schedule, now);
                is_behind |= !is_at_limit && !table.backfill.is_empty();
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
            false => instant_of(deployed_at).max(instant_of(chosen_at) - 2),
        };
        Timetable { seen, last, newest: last, ..Timetable::default() }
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

    /// Starts the run of one firing. `since` is that of this node as the coordinator.
    async fn fire(
        &self,
        Deployed { version, deployment }: &Deployed,
        schedule: &Schedule,
        since: u64,
        Due { instant, is_backfill }: Due,
    ) -> Firing {
        let workflow = &deployment.workflow;
        let is_coordinator = self.may_fire(workflow, since).await;
        // A pause, or a version with another schedule, may have come since this look began.
        let is_paused =
            !is_backfill && self.admission.cluster.borrow().pauses_of(workflow).is_paused();
        let is_active =
            self.admission.active(workflow).is_ok_and(|it| Arc::ptr_eq(&it.version, version));
        if !is_coordinator || is_paused || !is_active {
            return Firing::Deferred;
        }
        let run = NewRun {
            key: Some(Key::without_input(key(schedule, instant))),
            scheduled_at: Some(instant as u64),
            may_replace: !is_backfill,
            ..NewRun::new(schedule.input.clone(), self.recorder.traces.begin(None))
        };
        let started = match self.admission.admit(workflow, run).await {
            Ok(run) => run.wait_until_durable().await,
            Err(Rejection::Refused(refusal)) => Err(refusal),
            Err(_) => return Firing::Deferred,
        };
        match started {
            Ok(()) | Err(Refusal::KeyElsewhere(_) | Refusal::KeyOnly(..)) => Firing::Started,
            Err(Refusal::AtLimit(_)) => Firing::AtLimit,
            Err(_) => Firing::Deferred,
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
