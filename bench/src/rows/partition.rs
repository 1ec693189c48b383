//! The partitioner: how long it takes on large graphs, and how near the best it comes on small ones.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use levada_partition::{Measurements, Node, Partitioner, Rating, StepMeasurements};
use levada_proto::cluster::Capacity;
use levada_proto::{Group, NodeId, Plan};
use levada_workflow::Workflow;

use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::Levada;

const FUNCTIONS: usize = 200;
const SMALL_STEPS: usize = 7;
const SMALL_NODES: u16 = 3;

pub fn measure(_: &Levada, report: &mut Report) -> Result<()> {
    for (steps, limit_ms) in pick(vec![(1000, 100.0), (10_000, 5000.0)], vec![(100, 100.0)]) {
        // From nearly a chain to a wide mesh; the slowest counts.
        let times = [2, 10, 100].into_iter().map(|reach| milliseconds(steps, reach));
        let slowest = times.collect::<Result<Vec<_>>>()?.into_iter().fold(0.0, f64::max);
        report
            .row(format!("a plan for {steps} steps"), "ms", slowest)
            .target(Target::Under(limit_ms));
    }
    let graphs = pick(200, 3);
    let distances = (0..graphs).map(distance_from_best).collect::<Result<Vec<_>>>()?;
    let [ours, hash] = [0, 1].map(|which| distances.iter().map(move |pair| pair[which]));
    let [ours_mean, hash_mean] = [&ours, &hash].map(|all| all.clone().sum::<f64>() / graphs as f64);
    report.row("over the best plan, mean", "%", ours_mean).beside("hash", hash_mean);
    report
        .row("over the best plan, worst", "%", ours.fold(0.0, f64::max))
        .beside("hash", hash.fold(0.0, f64::max));
    report.note(format!(
        "Random DAGs on 100 nodes, the slowest of three shapes. Distances are by the cost model, over \
         {graphs} DAGs of {SMALL_STEPS} steps on {SMALL_NODES} nodes, against every placement."
    ));
    Ok(())
}

fn milliseconds(steps: usize, reach: usize) -> Result<f64> {
    let (workflow, measured) = random_dag(&mut Rng::with_seed(1), steps, reach)?;
    let nodes = nodes(100, 256, 256 << 20);
    let mut times = Vec::new();
    for _ in 0..3 {
        let began = Instant::now();
        let partitioner = Partitioner::new(&workflow, &measured, &nodes);
        let plan = partitioner.best(None);
        times.push(began.elapsed().as_secs_f64() * 1e3);
        let [rating, hash] = [&plan, &partitioner.by_hash()].map(|plan| partitioner.rate(plan));
        ensure!(
            rating.is_some() && rating < hash,
            "its plan is rated {rating:?}, and hash {hash:?}"
        );
    }
    times.sort_by(f64::total_cmp);
    Ok(times[1])
}

/// How much slower than the best plan the partitioner's is, and the hash plan, in percent.
fn distance_from_best(seed: u64) -> Result<[f64; 2]> {
    let rng = &mut Rng::with_seed(seed);
    let (workflow, measured) = random_dag(rng, SMALL_STEPS, 3)?;
    // Too few slots for all on one node, or there would be nothing to decide.
    let nodes = nodes(SMALL_NODES, rng.u32(3..6), 1 << 40);
    let partitioner = Partitioner::new(&workflow, &measured, &nodes);
    let placement = |number: u32| {
        let group = |step: usize| Group {
            steps: vec![format!("s{step}")],
            nodes: vec![NodeId(
                (number / u32::from(SMALL_NODES).pow(step as u32)) as u16 % SMALL_NODES,
            )],
            spread: None,
        };
        Plan { groups: (0..SMALL_STEPS).map(group).collect(), ..Plan::default() }
    };
    let all = (0..u32::from(SMALL_NODES).pow(SMALL_STEPS as u32))
        .filter_map(|n| partitioner.rate(&placement(n)));
    let best =
        all.reduce(|best, other| if other < best { other } else { best }).context("no plan")?;
    let distance = |plan: Plan| -> Result<f64> {
        let Rating { overflow, seconds, .. } =
            partitioner.rate(&plan).context("the plan is not whole")?;
        ensure!(overflow == best.overflow, "seed {seed}: the plan overfills a node, and need not");
        Ok((seconds / best.seconds - 1.0) * 100.0)
    };
    Ok([distance(partitioner.best(None))?, distance(partitioner.by_hash())?])
}

pub fn nodes(count: u16, slots: u32, quota_bytes: u64) -> Vec<Node> {
    let capacity =
        Capacity { slots, cores: 8, memory_bytes: 1 << 40, quota_bytes, gained_bytes: 0 };
    (0..count).map(|id| Node { id: NodeId(id), capacity, ..Node::default() }).collect()
}

/// Each step takes 0.1 to 10 ms, gives 1 KiB to 32 MiB, and reads two of the `reach` before it.
pub fn random_dag(rng: &mut Rng, steps: usize, reach: usize) -> Result<(Workflow, Measurements)> {
    let functions: String =
        (0..FUNCTIONS.min(steps)).map(|number| format!("  f{number}: {{}}\n")).collect();
    let mut yaml = format!(
        "name: dag\ndefaults: {{handler: m.f}}\nfunctions:\n{functions}steps:\n- parallel:\n"
    );
    let mut measured = Measurements { runs_per_second: 0.01, ..Measurements::default() };
    let sizes: Vec<f64> = (0..steps).map(|_| 2f64.powf(10.0 + 15.0 * rng.f64())).collect();
    for step in 0..steps {
        let reads: Vec<usize> =
            (0..step.min(2)).map(|_| rng.usize(step.saturating_sub(reach)..step)).collect();
        let names: Vec<String> = reads.iter().map(|read| format!("s{read}")).collect();
        yaml += &format!(
            "  - {{id: s{step}, call: f{}, with: {{x: '${{ [{}] }}'}}}}\n",
            step % FUNCTIONS,
            names.join(", ")
        );
        let seconds = 1e-4 * 100f64.powf(rng.f64());
        measured.run_seconds += seconds;
        measured.steps.insert(
            format!("s{step}"),
            StepMeasurements { seconds, queue_seconds: 0.0, calls: 1.0 },
        );
        measured.edges.extend(
            reads.iter().map(|read| ((format!("s{read}"), format!("s{step}")), sizes[*read])),
        );
    }
    Ok((Workflow::parse(&(yaml + "output: null\n"), "levada.yaml".as_ref())?, measured))
}
