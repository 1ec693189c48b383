//! Keeps the engine's plans, and what its shard wants of the pools, in step with the catalog.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use levada_dispatch::{Dispatcher, Version};
use levada_engine::{Engine, Time};
use levada_proto::cluster::Stage;
use levada_proto::{NodeId, Plan, PlanId};

use crate::catalog::{Catalog, Deployed};
use crate::exchange::Access;
use crate::pools::{Want, Wants};

pub(crate) struct Plans<V> {
    node: NodeId,
    catalog: Arc<Catalog<V>>,
    /// The catalog's plans, and any others that still have runs with their home here.
    entries: BTreeMap<PlanId, Entry<V>>,
}

struct Entry<V> {
    version: Arc<V>,
    /// The functions that the plan puts on this node.
    functions: BTreeSet<usize>,
    is_active: bool,
    home_runs: usize,
}

impl<V: Version> Entry<V> {
    fn new(version: &Arc<V>, functions: BTreeSet<usize>) -> Self {
        Self { version: version.clone(), functions, is_active: false, home_runs: 0 }
    }
}

impl<V: Version> Plans<V> {
    pub fn new(node: NodeId) -> Self {
        Self { node, catalog: Arc::default(), entries: BTreeMap::new() }
    }

    /// Puts a catalog's plans in force, and forgets the others once they have no run here.
    pub fn adopt(&mut self, catalog: Arc<Catalog<V>>, engine: &mut Engine, access: &mut Access<V>) {
        let shard = access.shard;
        for (id, deployed @ Deployed { deployment, version }) in &catalog.plans {
            self.entries.entry(*id).or_insert_with(|| {
                engine.add_plan(*id, version.workflow().clone(), &deployment.plan);
                let mut functions = deployed.functions_on(self.node);
                access.visit(|pools, _| {
                    pools.open(shard, version);
                    functions.retain(|function| pools.dispatcher.can_run(version, *function));
                });
                Entry::new(version, functions)
            });
        }
        self.entries.retain(|id, entry| {
            let stage = catalog.plans.get(id).map(|deployed| deployed.deployment.stage);
            entry.is_active = stage == Some(Stage::Active);
            let is_needed = stage.is_some() || entry.home_runs > 0;
            if !is_needed {
                engine.forget_plan(*id);
            }
            is_needed
        });
        self.catalog = catalog;
        let wants = self.wants();
        access.visit(|pools, now| pools.set_wants(shard, wants, now));
    }

    fn wants(&self) -> Wants<V> {
        let mut wants = Wants::new();
        for Entry { version, functions, is_active, .. } in self.entries.values() {
            let none = || Want { version: version.clone(), min_instances: BTreeMap::new() };
            let want = wants.entry(version.number()).or_insert_with(none);
            for &index in functions {
                let count = version.workflow().functions[index].min_instances;
                let most = want.min_instances.entry(index).or_default();
                *most = if *is_active { count } else { *most };
            }
        }
        wants
    }

    /// Returns, for each function that a new plan must load here, how many instances to have ready.
    pub fn instances_to_warm(
        &self,
        new: &Deployed<V>,
        dispatcher: &Dispatcher<V>,
        now: Time,
    ) -> Vec<(usize, u32)> {
        let Some(measured) = &new.deployment.warm else { return Vec::new() };
        let old = self.catalog.active.get(&new.deployment.workflow).map(|old| &*old.version);
        let wanted = |index: usize| {
            let function = &new.version.workflow().functions[index];
            let in_use = old.and_then(|old| {
                let same = old.workflow().functions.iter().position(|f| f.name == function.name)?;
                Some(dispatcher.in_use(old, same, now))
            });
            let counts =
                [Some(function.min_instances), in_use, measured.get(&function.name).copied()];
            (index, counts.into_iter().flatten().fold(1, u32::max))
        };
        let functions = self.entries.get(&new.deployment.id).map(|entry| &entry.functions);
        functions.into_iter().flatten().copied().map(wanted).collect()
    }

    pub fn version(&self, plan: PlanId) -> Option<&Arc<V>> {
        self.entries.get(&plan).map(|entry| &entry.version)
    }

    /// Chooses the plan for a new epoch. A version that is no longer active has all its ops on
    /// this node, as the others may have dropped it.
    pub fn begin_epoch(
        &mut self,
        version: &Arc<V>,
        engine: &mut Engine,
        access: &mut Access<V>,
    ) -> PlanId {
        let id = match self.catalog.active.get(&version.workflow().name) {
            Some(active) if active.version.number() == version.number() => active.deployment.id,
            _ => version.plan_at_home(),
        };
        let entry = self.entries.entry(id).or_insert_with(|| {
            engine.add_plan(id, version.workflow().clone(), &Plan::default());
            let shard = access.shard;
            access.visit(|pools, _| pools.open(shard, version));
            Entry::new(version, BTreeSet::new())
        });
        entry.home_runs += 1;
        id
    }

    /// Notes the end of an epoch. Returns true if it was the last of a plan that takes no new runs.
    pub fn end_epoch(&mut self, plan: PlanId) -> bool {
        self.entries.get_mut(&plan).is_some_and(|entry| {
            entry.home_runs -= 1;
            !entry.is_active && entry.home_runs == 0
        })
    }

    /// Lists the plans that take no new runs, but still have some with their home here.
    pub fn draining(&self) -> Vec<PlanId> {
        let draining = self.entries.iter().filter(|(_, it)| !it.is_active && it.home_runs > 0);
        draining.map(|(id, _)| *id).collect()
    }
}
