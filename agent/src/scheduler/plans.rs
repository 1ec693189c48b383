//! Keeps the engine's plans and the instances' versions in step with the catalog.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use levada_engine::{Engine, Time};
use levada_proto::cluster::Stage;
use levada_proto::{Blob, NodeId, OpId, PlanId, Value};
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
    deployed: Deployed,
    /// Those that it puts on this node.
    functions: BTreeSet<usize>,
    active: bool,
    home_runs: usize,
    edges: FxHashMap<Edge, IntCounter>,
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
                engine.add_plan(*id, deployed.version.workflow.clone(), &deployed.deployment.plan);
                instances.add_version(&deployed.version);
                let functions = deployed.functions_on(self.node);
                Entry {
                    deployed: deployed.clone(),
                    functions,
                    active: false,
                    home_runs: 0,
                    edges: FxHashMap::default(),
                }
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
        self.entries.values().for_each(|entry| {
            versions.entry(entry.deployed.version.number).or_default().push(entry)
        });
        instances.retain_versions(|number| versions.contains_key(&number), now);
        for plans in versions.values() {
            let version = &plans[0].deployed.version;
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
        let serves = |entry: &&Entry| {
            entry.active && entry.deployed.deployment.workflow == new.deployment.workflow
        };
        let old = self.entries.values().find(serves).map(|entry| &entry.deployed.version);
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
        self.entries.get(&plan).map(|entry| &entry.deployed.version)
    }

    pub fn count_edge(&mut self, plan: PlanId, from: OpId, to: OpId, value: &Value, pushed: bool) {
        let Some(Entry { deployed, edges, .. }) = self.entries.get_mut(&plan) else { return };
        let (version, bytes) = (&deployed.version, value.weight().total_bytes());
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

    pub fn run_began(&mut self, plan: PlanId) {
        self.entries.entry(plan).and_modify(|entry| entry.home_runs += 1);
    }

    /// The run's version, and whether it was the last of a retired plan.
    pub fn run_ended(&mut self, plan: PlanId) -> Option<(Arc<Version>, bool)> {
        let entry = self.entries.get_mut(&plan)?;
        entry.home_runs -= 1;
        Some((entry.deployed.version.clone(), !entry.active && entry.home_runs == 0))
    }

    pub fn draining(&self) -> Vec<PlanId> {
        let draining =
            self.entries.iter().filter(|(_, entry)| !entry.active && entry.home_runs > 0);
        draining.map(|(id, _)| *id).collect()
    }
}
