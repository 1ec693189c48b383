use std::time::{Duration, UNIX_EPOCH};

use levada_proto::cluster::{Capacity, Cluster, Member, Stage, Version};
use levada_proto::{Group, NodeId, Plan, PlanId};
use levada_workflow::Workflow;

use super::machine::{Check, Proposal, Rollout};
use crate::sessions::{Session, Sessions};

/// A cluster of three nodes, named n0 to n2.
struct World {
    cluster: Cluster,
    sessions: Sessions,
}

impl World {
    fn new() -> Self {
        let member = |id| Member {
            id: NodeId(id),
            name: format!("n{id}"),
            address: ([127, 0, 0, 1], id).into(),
            capacity: Capacity::default(),
            offer: Default::default(),
            up: true,
            draining: false,
        };
        let cluster = Cluster { members: (0..3).map(member).collect(), ..Cluster::default() };
        Self { cluster, sessions: (0..3).map(|id| (NodeId(id), Session::new(None))).collect() }
    }

    fn begin(&mut self, version: &str, node: u16) -> Rollout {
        let yaml = "name: app\nfunctions: {f: {handler: m.f, start_timeout: 40s}}\nsteps: [{id: a, call: f}]";
        let group = Group { steps: vec!["a".into()], nodes: vec![NodeId(node)], spread: None };
        let proposal = Proposal {
            workflow: &Workflow::parse(yaml, "levada.yaml".as_ref()).unwrap(),
            version: Version {
                id: version.into(),
                folder: None,
                images: [].into(),
                deployed_at: UNIX_EPOCH,
            },
            plan: Plan { groups: vec![group], ..Plan::default() },
            reason: String::new(),
            check: Check::Handlers,
            measured: None,
        };
        self.cluster.revision += 1;
        Rollout::begin(&mut self.cluster, proposal, UNIX_EPOCH)
    }

    fn deploy(&mut self, version: &str, node: u16) {
        self.begin(version, node).activate(&mut self.cluster);
    }

    /// Has a node report on the latest deployment.
    fn report(&mut self, node: u16, outcome: Result<(), &str>) {
        let prepared = (PlanId(self.cluster.revision), outcome.map_err(String::from));
        self.sessions.get_mut(&NodeId(node)).unwrap().report.prepared.push(prepared);
    }

    fn poll(&self, rollout: &Rollout, seconds: u64, is_awaited: bool) -> String {
        let elapsed = Duration::from_secs(seconds);
        match rollout.poll(&self.cluster, &self.sessions, elapsed, is_awaited) {
            None => "waiting".into(),
            Some(Ok(())) => "ready".into(),
            Some(Err(error)) => error.to_string(),
        }
    }

    fn deployments(&self) -> Vec<(&str, u32, Stage)> {
        let deployments = self.cluster.deployments.iter();
        deployments.map(|it| (&*it.version.id, it.revision, it.stage)).collect()
    }
}

#[test]
fn the_old_version_takes_the_runs_until_every_node_has_prepared_the_new() {
    let mut world = World::new();
    world.deploy("old", 0);
    (0..3).for_each(|node| world.report(node, Ok(())));
    let rollout = world.begin("new", 0);
    for node in 0..3 {
        assert_eq!(world.poll(&rollout, 0, false), "waiting");
        world.report(node, Ok(()));
    }
    assert_eq!(world.poll(&rollout, 0, false), "ready");
    assert_eq!(world.deployments(), [("old", 1, Stage::Active), ("new", 1, Stage::Preparing)]);
    rollout.activate(&mut world.cluster);
    assert_eq!(world.deployments(), [("old", 1, Stage::Retired), ("new", 1, Stage::Active)]);
}

#[test]
fn one_refusal_ends_it_at_once_and_leaves_the_old_version() {
    let mut world = World::new();
    world.deploy("old", 0);
    let rollout = world.begin("new", 0);
    world.report(2, Err("no module m"));
    assert_eq!(world.poll(&rollout, 0, false), "it cannot start on node n2: no module m");
    rollout.abandon(&mut world.cluster);
    assert_eq!(world.deployments(), [("old", 1, Stage::Active)]);
}

#[test]
fn it_ends_if_either_plan_loses_a_node_but_does_not_wait_for_another_lost_node() {
    for (lost, expected) in [(0, "a node went down"), (1, "a node went down"), (2, "ready")] {
        let mut world = World::new();
        world.deploy("old", 0);
        let rollout = world.begin("new", 1);
        (0..2).for_each(|node| world.report(node, Ok(())));
        world.cluster.members[lost].up = false;
        assert!(world.poll(&rollout, 0, false).starts_with(expected), "with n{lost} lost");
    }
}

#[test]
fn a_new_plan_can_replace_one_whose_node_is_already_down() {
    let mut world = World::new();
    world.deploy("same", 0);
    world.cluster.members[0].up = false;
    let rollout = world.begin("same", 1);
    (1..3).for_each(|node| world.report(node, Ok(())));
    assert_eq!(world.poll(&rollout, 0, false), "ready");
    rollout.activate(&mut world.cluster);
    assert_eq!(world.deployments(), [("same", 1, Stage::Retired), ("same", 2, Stage::Active)]);
}

#[test]
fn a_slow_one_gives_way_to_a_later_change_or_times_out() {
    let mut world = World::new();
    let rollout = world.begin("new", 0);
    assert_eq!(world.poll(&rollout, 2, true), "waiting");
    assert_eq!(world.poll(&rollout, 3, true), "a later change took its place");
    assert_eq!(world.poll(&rollout, 99, false), "waiting");
    assert!(world.poll(&rollout, 100, false).contains("not ready on every node after 100s"));
}
