//! Keeps the engine's plans and the instances' versions in step with the catalog.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use levada_engine::{Engine, Time};
use levada_proto::control::Stage;
use levada_proto::{NodeId, OpId, PlanId};
use prometheus::IntCounter;
use rustc_hash::FxHashMap;

use crate::catalog::{Catalog, Deployed, Version};
use crate::instances::Instances;

/// From, to, and the path's label.
type Edge = (OpId, OpId, &'static str);

pub(super) struct Plans {
    node: NodeId,
    entries: BTreeMap<PlanId, Entry>,
}

struct Entry {
    deployed: Deployed,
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
            let entry = self.entries.entry(*id).or_insert_with(|| {
                engine.add_plan(*id, deployed.version.workflow.clone(), &deployed.plan);
                instances.add_version(&deployed.version);
                Entry { deployed: deployed.clone(), home_runs: 0, edges: FxHashMap::default() }
            });
            entry.deployed.stage = deployed.stage;
        }
        let unwanted = |id: &PlanId, entry: &mut Entry| {
            !catalog.plans.contains_key(id) && entry.home_runs == 0
        };
        self.entries.extract_if(.., unwanted).for_each(|(id, _)| engine.forget_plan(id));

        let mut kept_warm: BTreeMap<u32, (&Version, BTreeSet<usize>)> = BTreeMap::new();
        for Entry { deployed, .. } in self.entries.values() {
            let version = &*deployed.version;
            let (_, functions) =
                kept_warm.entry(version.number).or_insert((version, BTreeSet::new()));
            if deployed.stage == Stage::Active {
                functions.extend(self.functions_here(deployed));
            }
        }
        instances.retain_versions(|number| kept_warm.contains_key(&number), now);
        for (version, functions) in kept_warm.values() {
            for (index, function) in version.workflow.functions.iter().enumerate() {
                let count = if functions.contains(&index) { function.min_instances } else { 0 };
                instances.set_min_instances(version, index, count, now);
            }
        }
    }

    fn functions_here(&self, deployed: &Deployed) -> BTreeSet<usize> {
        let groups = deployed.plan.groups.iter().filter(|group| group.nodes.contains(&self.node));
        let steps: BTreeSet<&String> = groups.flat_map(|group| &group.steps).collect();
        let calls = deployed.version.workflow.graph.calls();
        calls.filter(|(op, _)| steps.contains(&op.label)).map(|(_, call)| call.function).collect()
    }

    pub fn version(&self, plan: PlanId) -> Option<&Arc<Version>> {
        self.entries.get(&plan).map(|entry| &entry.deployed.version)
    }

    pub fn count_edge(&mut self, plan: PlanId, edge: Edge, bytes: u64) {
        let Some(Entry { deployed, edges, .. }) = self.entries.get_mut(&plan) else { return };
        let (from, to, path) = edge;
        edges
            .entry(edge)
            .or_insert_with(|| deployed.version.meters.edge(from, to, path))
            .inc_by(bytes);
    }

    pub fn run_began(&mut self, plan: PlanId) {
        self.entries.entry(plan).and_modify(|entry| entry.home_runs += 1);
    }

    /// The run's version, and whether it was the last of a retired plan.
    pub fn run_ended(&mut self, plan: PlanId) -> Option<(Arc<Version>, bool)> {
        let entry = self.entries.get_mut(&plan)?;
        entry.home_runs -= 1;
        Some((entry.deployed.version.clone(), entry.is_drained()))
    }

    pub fn drained(&self) -> Vec<PlanId> {
        self.entries.iter().filter(|(_, entry)| entry.is_drained()).map(|(id, _)| *id).collect()
    }
}

impl Entry {
    fn is_drained(&self) -> bool {
        self.deployed.stage == Stage::Retired && self.home_runs == 0
    }
}
