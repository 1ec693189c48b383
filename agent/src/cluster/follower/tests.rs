use std::time::{Instant, UNIX_EPOCH};

use levada_proto::Plan;
use levada_proto::cluster::{Capacity, Deployment, Member};

use super::*;

const NODE: NodeId = NodeId(0);

/// Makes a cluster. Each plan is given as its id, its stage and its revision.
fn cluster(draining: bool, plans: &[(u64, Stage, u32)]) -> Arc<Cluster> {
    let deploy = |&(id, stage, revision): &(u64, Stage, u32)| Deployment {
        id: PlanId(id),
        stage,
        workflow: "w".into(),
        version: cluster::Version {
            id: id.to_string(),
            folder: None,
            images: [].into(),
            deployed_at: UNIX_EPOCH,
        },
        plan: Plan::default().into(),
        revision,
        reason: String::new(),
        made_at: UNIX_EPOCH,
        warm: None,
    };
    let (address, capacity) = (([127, 0, 0, 1], 1).into(), Capacity::default());
    let member = Member {
        id: NODE,
        name: "n".into(),
        address,
        capacity,
        offer: Arc::default(),
        up: true,
        draining,
    };
    let deployments = plans.iter().map(deploy).map(Arc::new).collect();
    Arc::new(Cluster { members: vec![member], deployments, ..Cluster::default() })
}

fn loaded(_: &cluster::Version) -> Load<()> {
    Load::Done(Arc::new(()))
}

fn booted(cluster: Arc<Cluster>) -> Follower {
    let mut follower = Follower::new(NODE, cluster);
    assert!(follower.decide(loaded).prepare.is_empty());
    follower.handle(Event::PeersReached);
    follower
}

fn to_prepare(follower: &mut Follower) -> Vec<u64> {
    follower.decide(loaded).prepare.iter().map(|new| new.deployment.id.0).collect()
}

#[test]
fn a_node_loads_its_plans_then_connects_and_only_then_takes_runs() {
    let mut follower = Follower::new(NODE, cluster(false, &[(1, Stage::Active, 1)]));
    let steps =
        |it: Decision<()>| (it.connects, it.awaits_peers, it.closed, it.catalog.active.len());
    let starting = Some(Closed::Starting);
    assert_eq!(steps(follower.decide(|_| Load::UnderWay)), (false, false, starting, 0));
    assert_eq!(steps(follower.decide(loaded)), (true, true, starting, 1));
    assert_eq!(steps(follower.decide(loaded)), (true, false, starting, 1));
    follower.handle(Event::PeersReached);
    assert_eq!(steps(follower.decide(loaded)), (true, false, None, 1));
    follower.handle(Event::Described(cluster(true, &[])));
    assert_eq!(steps(follower.decide(loaded)), (true, false, Some(Closed::Draining), 0));
}

#[test]
fn a_version_that_never_loads_holds_up_a_start_only_for_a_while() {
    let mut follower = Follower::new(NODE, cluster(false, &[(1, Stage::Active, 1)]));
    follower.handle(Event::LoadWaitOver);
    assert!(follower.decide(|_| Load::<()>::UnderWay).awaits_peers);
}

#[test]
fn a_new_plan_is_warmed_once_and_reported_until_it_is_decided() {
    let mut follower = booted(cluster(false, &[(1, Stage::Preparing, 1)]));
    assert_eq!((to_prepare(&mut follower), to_prepare(&mut follower)), (vec![1], vec![]));
    assert_eq!(follower.report(&[]).prepared, []);
    follower.handle(Event::Prepared(PlanId(1), Ok(())));
    assert_eq!(follower.report(&[]).prepared, [(PlanId(1), Ok(()))]);
    follower.handle(Event::Described(cluster(false, &[(1, Stage::Active, 1)])));
    follower.decide(loaded);
    follower.handle(Event::Prepared(PlanId(1), Ok(())));
    assert_eq!(follower.report(&[]).prepared, []);
}

#[test]
fn a_version_that_cannot_load_is_refused_with_the_cause() {
    let mut follower = booted(cluster(false, &[(1, Stage::Preparing, 1)]));
    follower.decide(|_| Load::<()>::Failed {
        cause: "why".into(),
        at: Instant::now(),
        is_final: true,
    });
    assert_eq!(follower.report(&[]).prepared, [(PlanId(1), Err("why".into()))]);
}

#[test]
fn a_full_disk_refuses_a_new_version_and_takes_a_new_plan_of_a_known_one() {
    let mut follower =
        booted(cluster(false, &[(1, Stage::Preparing, 1), (2, Stage::Preparing, 2)]));
    follower.handle(Event::Saved(Err("no room".into())));
    assert_eq!(to_prepare(&mut follower), [2]);
    assert_eq!(follower.report(&[]).prepared, [(PlanId(1), Err("no room".into()))]);
}

#[test]
fn a_retired_plan_is_drained_when_no_run_of_this_home_uses_it() {
    let follower = booted(cluster(false, &[(1, Stage::Retired, 1), (2, Stage::Retired, 1)]));
    assert_eq!(follower.report(&[PlanId(2)]).drained, [PlanId(1)]);
}
