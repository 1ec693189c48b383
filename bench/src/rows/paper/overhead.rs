//! Scheduling overhead: a run's time, less the execution time along its critical path.

use anyhow::{Context, Result};
use serde_json::Value;

use super::stopwatch::Stopwatch;
use super::subject::Subject;
use super::{Lab, master, tasks};
use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::{Api, Cluster};
use crate::samples::Figure;

/// With the most milliseconds that it should take.
const SOURCES: &[(&str, Option<f64>)] = &[
    ("faasflow/cycles", Some(5.0)),
    ("faasflow/genome", Some(5.0)),
    ("faasflow/video", None),
    ("faasflow/wordcount", None),
    ("wfformat/sarek-dirt02-001.json", None),
    ("wfformat/srasearch-chameleon-10a-001.json", None),
    ("wfformat/genome-200.json", None),
];

pub fn measure(lab: &Lab, report: &mut Report) -> Result<()> {
    let cluster = lab.cluster()?;
    for &(source, limit_ms) in pick(SOURCES, &SOURCES[1..3]) {
        let mut subject = Subject::stand_ins(lab, source, pick(0.8, 0.05), 0.0)?;
        let stopwatch = Stopwatch::attach(&mut subject)?;
        cluster.deploy(subject.folder.path())?;
        let folder = master::worker_folder(&subject)?;
        let (levada, only) = (lab.levada, [folder.path()]);
        let [ours, masters, over_sleeps] = levada.with_dev(&only, |a| {
            levada.with_dev(&only, |b| {
                levada.with_dev(&only, |c| {
                    take_turns(&cluster, &subject, &stopwatch, [&a.api, &b.api, &c.api])
                })
            })
        })?;
        cluster.delete(&subject.name)?;
        let name = format!("{}, {} calls", subject.name, subject.tasks.len());
        report
            .row(&name, "ms", ours)
            .beside("master-side", masters)
            .target(limit_ms.map(|_| Target::RatioAtMost(1.0)));
        if let Some(limit_ms) = limit_ms {
            report
                .row(name, "ms", ours)
                .beside("counting only sleeps as execution", over_sleeps)
                .target(Target::Under(limit_ms));
        }
    }
    report.note("Stand-ins with no data, scaled so that the critical path is 0.8 s. Both sides place calls alike.");
    Ok(())
}

fn take_turns(
    cluster: &Cluster,
    subject: &Subject,
    stopwatch: &Stopwatch,
    workers: [&Api; 3],
) -> Result<[Figure; 3]> {
    let (plan, tasks) = (cluster.plan(&subject.name)?, &subject.tasks);
    let places = tasks.iter().zip(0..).map(|(task, turn)| place(&plan, &task.step, turn));
    let workers = places.map(|node| Some(workers[node?])).collect::<Option<Vec<_>>>();
    let workers = workers.with_context(|| format!("a step is not in {plan}"))?;
    let (warm_up, runs) = pick((4, 11), (0, 1));
    let [mut ours, mut masters, mut over_sleeps] = [const { Vec::new() }; 3];
    for _ in 0..warm_up + runs {
        let run_ms = subject.run_ms(cluster.api())?;
        ours.push(run_ms - stopwatch.critical_ms(tasks)?);
        over_sleeps.push(run_ms - tasks::critical_seconds(tasks) * 1e3);
        masters.push(master::run_ms(tasks, &workers)? - stopwatch.critical_ms(tasks)?);
    }
    Ok([ours, masters, over_sleeps].map(|all| Figure::of_runs(&all[warm_up..])))
}

/// Nodes are named for their addresses, which end in 1 to 3.
fn place(plan: &Value, step: &str, turn: usize) -> Option<usize> {
    let has_step =
        |group: &&Value| group["steps"].as_array().is_some_and(|all| all.contains(&step.into()));
    let group = plan["groups"].as_array()?.iter().find(has_step)?;
    let nodes = group["nodes"].as_array()?;
    let node = &nodes[if group["spread"] == true { turn % nodes.len() } else { 0 }];
    node.as_str()?.rsplit('.').next()?.parse::<usize>().ok()?.checked_sub(1)
}
