//! Messages a run as the cluster grows, with the real engines and partitioner in one process.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use levada_engine::{Action, Engine, Event, Notice, Start, Time};
use levada_partition::Partitioner;
use levada_proto::{Durability, NodeId, Plan, PlanId, RunId, Value};
use levada_workflow::Workflow;

use super::super::partition::{nodes, random_dag};
use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::Levada;

const STEPS: usize = 100;
const RUNS: u64 = 100;
const PLAN: PlanId = PlanId(1);

pub fn measure(_: &Levada, report: &mut Report) -> Result<()> {
    let (workflow, measured) = random_dag(&mut Rng::with_seed(1), STEPS, 10)?;
    let workflow = Arc::new(workflow);
    let mut smallest = None;
    for count in pick([10, 100, 1000], [10, 30, 100]) {
        let nodes = nodes(count, 64, 256 << 20);
        let partitioner = Partitioner::new(&workflow, &measured, &nodes);
        let plans = [partitioner.best(None), partitioner.by_hash()];
        let [grouped, hash] = plans.map(|plan| messages_a_run(&workflow, &plan, count));
        let (grouped, hash) = (grouped?, hash?);
        let &mut (first_grouped, first_hash) = smallest.get_or_insert((grouped, hash));
        let row = report.row(format!("{count} nodes, grouped"), "a run", grouped);
        row.beside("10 nodes", first_grouped).target(Target::RatioAtMost(1.1));
        report.row(format!("{count} nodes, by hash"), "a run", hash).beside("10 nodes", first_hash);
    }
    report.note(format!(
        "A random DAG of {STEPS} steps that each read two others. Each run comes to another node."
    ));
    Ok(())
}

fn messages_a_run(workflow: &Arc<Workflow>, plan: &Plan, count: u16) -> Result<f64> {
    let mut engines: Vec<_> = (0..count).map(|node| Engine::new(NodeId(node), 1)).collect();
    for (engine, node) in engines.iter_mut().zip(0..) {
        engine.add_plan(PLAN, workflow.clone(), plan);
        let peers = (0..count).filter(|peer| *peer != node);
        peers.for_each(|peer| engine.handle(Event::NodeBack(NodeId(peer)), Time::ZERO));
        while engine.poll_action().is_some() {}
    }
    let mut messages = 0;
    for serial in 1..=RUNS {
        let home = NodeId((serial * 7 % u64::from(count)) as u16);
        let start = Start {
            run: RunId { home, boot: 1, serial, nonce: 0 },
            input: Value::default(),
            avoid: Vec::new(),
            redrives: 0,
            id_redrives: 0,
            durability: Durability::Run,
            term: None,
            max_value_bytes: u64::MAX,
            replays: false,
            scheduled_at: None,
            span: None,
            unwind: None,
        };
        engines[usize::from(home.0)].start_run(PLAN, start, Time::ZERO);
        messages += settle(&mut engines, home)?;
    }
    Ok(messages as f64 / RUNS as f64)
}

/// Every call answers at once. Returns the messages that were sent.
fn settle(engines: &mut [Engine], home: NodeId) -> Result<u64> {
    let mut events = VecDeque::from([(home, Event::Timer)]);
    let (mut messages, mut calls, mut has_succeeded) = (0, 0, false);
    while let Some((node, event)) = events.pop_front() {
        let engine = &mut engines[usize::from(node.0)];
        engine.handle(event, Time::ZERO);
        while engine.advance() {}
        while let Some(action) = engine.poll_action() {
            match action {
                Action::Call(call) => {
                    calls += 1;
                    events.push_back((node, Event::CallStarted(call.id)));
                    events.push_back((node, Event::CallEnded(call.id, Ok(Value::default()))));
                }
                Action::Send(to, message) => {
                    messages += u64::from(!message.kind.is_upkeep());
                    events.push_back((to, Event::Message(node, message)));
                }
                Action::Notice(_, Notice::Ended(outcome)) => has_succeeded = outcome.is_ok(),
                Action::Passed { .. } | Action::LeaseExtended | Action::Balance(..) => {}
                other => bail!("nothing here should lead to {other:?}"),
            }
        }
    }
    ensure!(has_succeeded && calls == STEPS, "a run made {calls} calls, or did not succeed");
    Ok(messages)
}
