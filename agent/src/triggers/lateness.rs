//! Tells Prometheus which firing each workflow owes next, so that it can alert on a late one.

use std::collections::{BTreeMap, BTreeSet};

use levada_proto::cluster::instant_of;
use levada_workflow::Schedule;
use prometheus::IntGaugeVec;

use super::timetable::Timetable;
use super::timetables::{Name, Timetables};
use crate::admission::Admission;

pub(super) struct Lateness {
    due_at: IntGaugeVec,
    /// The workflows that have a series.
    reported: BTreeSet<String>,
}

impl Lateness {
    pub fn new(due_at: IntGaugeVec) -> Self {
        Self { due_at, reported: BTreeSet::new() }
    }

    /// Reports on the workflows that this node coordinates, also while it cannot fire. A paused
    /// workflow has no series.
    pub fn report(&mut self, admission: &Admission, timetables: &Timetables) {
        let (catalog, cluster) =
            (admission.serving.borrow().catalog.clone(), admission.cluster.borrow().clone());
        let mut owed = BTreeMap::new();
        for (workflow, coordinator) in
            cluster.coordinators.iter().filter(|(_, it)| it.node == admission.node)
        {
            let pauses = cluster.pauses_of(workflow);
            let Some(active) = catalog.active.get(workflow).filter(|_| !pauses.is_paused()) else {
                continue;
            };
            let began =
                instant_of(active.deployment.version.deployed_at.max(coordinator.chosen_at));
            let owed_by = |schedule: &Schedule| {
                let name = Name { workflow, since: coordinator.since, schedule: &schedule.id };
                let table = timetables
                    .get(name)
                    .unwrap_or(Timetable { seen: began, ..Timetable::default() });
                table.owed(schedule, pauses.last_end())
            };
            let oldest = active.version.workflow.schedules.iter().filter_map(owed_by).min();
            owed.extend(oldest.map(|instant| (workflow, instant)));
        }
        for workflow in self.reported.extract_if(.., |workflow| !owed.contains_key(workflow)) {
            _ = self.due_at.remove_label_values(&[workflow]);
        }
        for (workflow, instant) in owed {
            self.due_at.with_label_values(&[workflow]).set(instant);
            self.reported.insert(workflow.clone());
        }
    }
}
