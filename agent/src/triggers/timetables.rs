//! The timetables of this node's schedules, and the file that keeps them.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use levada_system::{blocking, stored};
use parking_lot::Mutex;

use super::timetable::Timetable;

/// Timetables by `Name`, which is written as its three parts with spaces between them.
type AllTables = BTreeMap<String, Timetable>;

/// One workflow's timetables, by schedule.
pub(crate) type Tables = BTreeMap<String, Timetable>;

/// Identifies one schedule's timetable.
#[derive(Clone, Copy)]
pub(super) struct Name<'a> {
    pub workflow: &'a str,
    /// `Coordinator::since`, so that a table from an earlier time as coordinator is not taken for
    /// the current one.
    pub since: u64,
    pub schedule: &'a str,
}

impl<'a> Name<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (workflow, rest) = text.split_once(' ')?;
        let (since, schedule) = rest.split_once(' ')?;
        Some(Self { workflow, since: since.parse().ok()?, schedule })
    }

    fn text(self) -> String {
        format!("{} {} {}", self.workflow, self.since, self.schedule)
    }
}

pub(crate) struct Timetables {
    /// The file of the tables. None on a node that keeps nothing on disk, and so fires no schedule.
    file: Option<PathBuf>,
    tables: Mutex<AllTables>,
    /// What the file holds. It is locked while the file is written.
    saved: tokio::sync::Mutex<AllTables>,
}

impl Timetables {
    pub fn open(file: Option<PathBuf>) -> io::Result<Arc<Self>> {
        let tables: AllTables =
            file.as_deref().map(stored::load).transpose()?.flatten().unwrap_or_default();
        Ok(Arc::new(Self { file, saved: tables.clone().into(), tables: tables.into() }))
    }

    pub fn is_on_disk(&self) -> bool {
        self.file.is_some()
    }

    pub(super) fn get(&self, name: Name) -> Option<Timetable> {
        self.tables.lock().get(&name.text()).cloned()
    }

    pub(super) fn set(&self, name: Name, table: Timetable) {
        self.tables.lock().insert(name.text(), table);
    }

    pub(super) fn retain(&self, is_needed: impl Fn(Name) -> bool) {
        self.tables.lock().retain(|name, _| Name::parse(name).is_some_and(&is_needed));
    }

    /// Returns, by schedule, the tables from this node's latest time as the workflow's coordinator.
    pub fn latest_of(&self, workflow: &str) -> Tables {
        let tables = self.tables.lock();
        let named = tables.iter().filter_map(|(name, table)| Some((Name::parse(name)?, table)));
        let own = named.filter(|(name, _)| name.workflow == workflow);
        let latest = own.clone().map(|(name, _)| name.since).max();
        own.filter(|(name, _)| Some(name.since) == latest)
            .map(|(name, table)| (name.schedule.to_owned(), table.clone()))
            .collect()
    }

    /// Returns the tables by workflow and `Coordinator::since`, and then by schedule.
    pub(super) fn by_coordinator(&self) -> BTreeMap<(String, u64), Tables> {
        let mut all = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (name, table) in self.tables.lock().iter() {
            if let Some(Name { workflow, since, schedule }) = Name::parse(name) {
                let own = all.entry((workflow.to_owned(), since)).or_default();
                own.insert(schedule.to_owned(), table.clone());
            }
        }
        all
    }

    /// Writes the file if a table has changed.
    pub(super) async fn save(&self) -> io::Result<()> {
        let Some(file) = self.file.clone() else { return Ok(()) };
        let mut saved = self.saved.lock().await;
        let tables = self.tables.lock().clone();
        if tables != *saved {
            *saved = blocking(move || stored::save(&file, &tables).map(|()| tables)).await?;
        }
        Ok(())
    }
}
