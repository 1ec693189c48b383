//! Fires the schedules of the workflows that this node keeps.
//!
//! A firing's run has its instant as its key, so a crash between the run and the note of it starts no other.

mod timetable;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use levada_home::{Key, Refusal, Request};
use levada_proto::{aside, stored};
use levada_workflow::Schedule;
use timetable::Timetable;

use crate::catalog::Deployed;
use crate::http::Api;

/// Clients cannot use such keys.
pub(crate) const KEY_PREFIX: &str = "schedule:";

/// By workflow, `Keeper::since` and schedule.
type Tables = BTreeMap<String, Timetable>;

pub(crate) struct Schedules {
    api: Arc<Api>,
    file: PathBuf,
    tables: Tables,
    /// By workflow, since when this node could fire.
    awake_since: BTreeMap<String, i64>,
    last_look: i64,
}

impl Schedules {
    pub fn open(api: Arc<Api>, file: PathBuf) -> io::Result<Self> {
        Ok(Self {
            api,
            tables: stored::load(&file)?.unwrap_or_default(),
            file,
            awake_since: BTreeMap::new(),
            last_look: 0,
        })
    }

    pub async fn fire_forever(mut self) {
        let mut saved = self.tables.clone();
        loop {
            self.fire_due().await;
            if self.tables != saved {
                let (file, tables) = (self.file.clone(), self.tables.clone());
                match aside(move || stored::save(&file, &tables).map(|()| tables)).await {
                    Ok(tables) => saved = tables,
                    Err(error) => tracing::debug!("{error}"),
                }
            }
            let into_second =
                SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_nanos();
            let is_queued = self.tables.values().any(|table| !table.queue.is_empty());
            let pause = Duration::from_secs(1) - Duration::from_nanos(into_second.into());
            tokio::time::sleep(if is_queued {
                pause.min(Duration::from_millis(50))
            } else {
                pause
            })
            .await;
        }
    }

    async fn fire_due(&mut self) {
        let (catalog, cluster) =
            (self.api.catalog.borrow().clone(), self.api.cluster.borrow().clone());
        if catalog.closed.is_some() {
            return self.awake_since.clear();
        }
        let (now, mut tables, mut awake) =
            (seconds(SystemTime::now()), Tables::new(), BTreeMap::new());
        for (workflow, keeper) in
            cluster.keepers.iter().filter(|(_, keeper)| keeper.node == self.api.node)
        {
            let name = |id: &str| format!("{workflow} {} {id}", keeper.since);
            let Some(deployed) =
                catalog.active.get(workflow).filter(|_| self.api.check_keeper(workflow).is_ok())
            else {
                // It is not loaded yet, or its keys have not come.
                let is_kept = |key: &&String| {
                    key.starts_with(&name("")) && cluster.active(workflow).is_some()
                };
                tables.extend(
                    self.tables
                        .keys()
                        .filter(is_kept)
                        .map(|key| (key.clone(), self.tables[key].clone())),
                );
                continue;
            };
            let awake_since = *awake
                .entry(workflow.clone())
                .or_insert(*self.awake_since.get(workflow).unwrap_or(&(now - 1)));
            for schedule in &deployed.version.workflow.schedules {
                let known = self.tables.get(&name(&schedule.id)).cloned();
                let mut table =
                    known.unwrap_or_else(|| self.first_table(deployed, schedule, keeper.chosen_at));
                table.advance(
                    schedule,
                    now,
                    awake_since,
                    self.is_running(workflow, schedule, &table),
                );
                while let Some(instant) =
                    table.due(schedule, self.is_running(workflow, schedule, &table))
                    && self.fire(deployed, schedule, instant).await
                {
                    table.last = table.queue.pop_front();
                }
                tables.insert(name(&schedule.id), table);
            }
        }
        (self.tables, self.awake_since, self.last_look) = (tables, awake, now);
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
            // So had the keeper before, but perhaps for one that was just due.
            false => seconds(deployed_at).max(seconds(chosen_at) - 2),
        };
        Timetable { seen, last, ..Timetable::default() }
    }

    fn is_running(&self, workflow: &str, schedule: &Schedule, table: &Timetable) -> bool {
        let run = table
            .last
            .and_then(|last| self.api.home.with_key(&workflow.into(), &key(schedule, last)));
        run.is_some_and(|run| run.home == self.api.node && self.api.home.is_under_way(run))
    }

    /// False if it must be tried again.
    async fn fire(
        &self,
        Deployed { version, deployment }: &Deployed,
        schedule: &Schedule,
        instant: i64,
    ) -> bool {
        if self.api.check_keeper(&deployment.workflow).is_err() {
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
            Err(refusal) => matches!(refusal, Refusal::KeyElsewhere(_)),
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
