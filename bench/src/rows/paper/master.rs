//! Master-side scheduling: one engine holds the graph, sends each call to a worker and hears of its
//! end. The workers are agents that know nothing of each other, with a workflow of one step.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use super::subject::Subject;
use super::tasks::Task;
use crate::rig::http::Poller;
use crate::rig::{Api, Variant};

const WORKFLOW: &str = "task";

pub fn worker_folder(subject: &Subject) -> Result<Variant> {
    Variant::of(subject.folder.path(), |file| {
        file["steps"] = json!([{"call": "stand_in", "with": "${ input }"}]);
        (file["name"], file["output"]) = (WORKFLOW.into(), "${ stand_in }".into());
    })
}

/// `workers` has one for each task.
pub fn run_ms(tasks: &[Task], workers: &[&Api]) -> Result<f64> {
    let request = |(task, api): (&Task, &&Api)| {
        api.invocation(WORKFLOW, &json!({"step": task.step, "seconds": task.seconds}).to_string())
    };
    let requests: Vec<_> = tasks.iter().zip(workers).map(request).collect();
    let mut connections = workers.iter().map(|api| api.connect()).collect::<Result<Vec<_>>>()?;
    let mut poller = Poller::of(connections.iter())?;
    let mut missing: Vec<usize> = tasks.iter().map(|task| task.after.len()).collect();
    let mut followers = vec![Vec::new(); tasks.len()];
    for (index, task) in tasks.iter().enumerate() {
        task.after.iter().for_each(|before| followers[*before].push(index));
    }
    // The workers have accepted the connections by then, as a master's would be open already.
    std::thread::sleep(std::time::Duration::from_millis(20));

    let (began, mut left) = (Instant::now(), tasks.len());
    for index in (0..tasks.len()).filter(|index| missing[*index] == 0) {
        connections[index].send(&requests[index])?;
    }
    while left > 0 {
        for index in poller.wait()? {
            let Some(response) = connections[index].receive()? else { continue };
            ensure!(response.success()? == br#"{"put":{}}"#, "wrong result from a worker");
            left -= 1;
            for &next in &followers[index] {
                missing[next] -= 1;
                if missing[next] == 0 {
                    connections[next].send(&requests[next])?;
                }
            }
        }
    }
    Ok(began.elapsed().as_secs_f64() * 1e3)
}
