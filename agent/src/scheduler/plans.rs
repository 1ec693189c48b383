//! Keeps the engine's plans and the instances' versions in step with the catalog.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use levada_engine::{Engine, Time};
use levada_proto::cluster::Stage;
use levada_proto::{Blob, NodeId, OpId, Plan, PlanId, Value};
use prometheus::IntCounter;
use rustc_hash::FxHashMap;

use crate::catalog::{Catalog, Deployed, Version};
use crate::instances::Instances;
use crate::store::Cell;

/// From, to, and whether it leaves the node.
type Edge = (OpId, OpId, bool);

pub(super) struct Plans {
    node: NodeId,
    entries: BTreeMap<PlanId, Entry>,
}

struct Entry {
    version: Arc<Version>,
    /// Those that it puts on this node.
    functions: BTreeSet<usize>,
    active: bool,
    home_runs: usize,
    edges: FxHashMap<Edge, IntCounter>,
}

impl Entry {
    fn add(
        id: PlanId,
        version: &Arc<Version>,
        plan: &Plan,
        functions: BTreeSet<usize>,
        engine: &mut Engine,
        instances: &mut Instances,
    ) -> Self {
        engine.add_plan(id, version.workflow.clone(), plan);
        instances.add_version(version);
        Self {
            version: version.clone(),
            functions,
            active: false,
            home_runs: 0,
            edges: FxHashMap::default(),
        }
    }
}

impl Plans {
    pub fn new(node: NodeId) -> Self {
        Self { node, entries: BTreeMap::new() }
    }

    pub fn adopt(
        &mut self,
        catalog: &Catalog,
        engine: &mut Engine,
        instances: &mut Instances,
        now: Time,
    ) {
        for (id, deployed) in &catalog.plans {
            self.entries.entry(*id).or_insert_with(|| {
                let functions = deployed.functions_on(self.node);
                Entry::add(
                    *id,
                    &deployed.version,
                    &deployed.deployment.plan,
                    functions,
                    engine,
                    instances,
                )
            });
        }
        for (id, entry) in &mut self.entries {
            entry.active =
                catalog.plans.get(id).is_some_and(|plan| plan.deployment.stage == Stage::Active);
        }
        let unwanted = |id: &PlanId, entry: &mut Entry| {
            !catalog.plans.contains_key(id) && entry.home_runs == 0
        };
        self.entries.extract_if(.., unwanted).for_each(|(id, _)| engine.forget_plan(id));

        let mut versions: BTreeMap<u32, Vec<&Entry>> = BTreeMap::new();
        self.entries
            .values()
            .for_each(|entry| versions.entry(entry.version.number).or_default().push(entry));
        instances.retain_versions(|number| versions.contains_key(&number), now);
        for plans in versions.values() {
            let version = &plans[0].version;
            for (index, function) in version.workflow.functions.iter().enumerate() {
                let here = plans.iter().filter(|plan| plan.functions.contains(&index));
                let count =
                    here.map(|plan| if plan.active { function.min_instances } else { 0 }).max();
                instances.set_min_instances(version, index, count, now);
            }
        }
    }

    /// For each function that must load here, how many instances it should have ready.
    pub fn wanted_warm(
        &self,
        new: &Deployed,
        instances: &Instances,
        now: Time,
    ) -> Vec<(usize, u32)> {
        let Some(busy) = &new.deployment.warm else { return Vec::new() };
        let serves =
            |entry: &&Entry| entry.active && entry.version.workflow.name == new.deployment.workflow;
        let old = self.entries.values().find(serves).map(|entry| &entry.version);
        let wanted = |index: usize| {
            let function = &new.version.workflow.functions[index];
            let before = old.and_then(|old| {
                Some((old, old.workflow.functions.iter().position(|f| f.name == function.name)?))
            });
            let in_use = before.map_or(0, |(old, index)| instances.in_use(old, index, now));
            (
                index,
                [function.min_instances, in_use]
                    .into_iter()
                    .chain(busy.get(&function.name).copied())
                    .fold(1, u32::max),
            )
        };
        new.functions_on(self.node).into_iter().map(wanted).collect()
    }

    pub fn version(&self, plan: PlanId) -> Option<&Arc<Version>> {
        self.entries.get(&plan).map(|entry| &entry.version)
    }

    pub fn count_edge(&mut self, plan: PlanId, from: OpId, to: OpId, value: &Value, pushed: bool) {
        let Some(Entry { version, edges, .. }) = self.entries.get_mut(&plan) else { return };
        let bytes = value.weight().total_bytes();
        if let Some(cell) = value.any_stored().filter(|_| !pushed).and_then(Blob::stored_as::<Cell>)
        {
            // It may yet be spilled.
            let version = version.clone();
            return cell
                .on_release(move |tier| version.meters.edge(from, to, tier.name()).inc_by(bytes));
        }
        let path = if pushed { "peer" } else { "inline" };
        edges
            .entry((from, to, pushed))
            .or_insert_with(|| version.meters.edge(from, to, path))
            .inc_by(bytes);
    }

    /// The plan for a new epoch. A version that is no longer active runs on this node alone, as the
    /// others may have dropped it.
    pub fn begin_run(
        &mut self,
        version: &Arc<Version>,
        catalog: &Catalog,
        engine: &mut Engine,
        instances: &mut Instances,
    ) -> PlanId {
        let active = catalog
            .active
            .get(&version.workflow.name)
            .filter(|active| active.version.id == version.id);
        let id = active
            .map_or(PlanId(u64::MAX - u64::from(version.number)), |active| active.deployment.id);
        let entry = self.entries.entry(id).or_insert_with(|| {
            Entry::add(id, version, &Plan::default(), BTreeSet::new(), engine, instances)
        });
        entry.home_runs += 1;
        id
    }

    /// Whether it was the last of a plan that takes no more.
    pub fn run_ended(&mut self, plan: PlanId) -> bool {
        self.entries.get_mut(&plan).is_some_and(|entry| {
            entry.home_runs -= 1;
            !entry.active && entry.home_runs == 0
        })
    }

    pub fn draining(&self) -> Vec<PlanId> {
        let draining =
            self.entries.iter().filter(|(_, entry)| !entry.active && entry.home_runs > 0);
        draining.map(|(id, _)| *id).collect()
    }
}
