//! An agent that is offered ten times the runs that it can carry.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use crate::effort::{pick, seconds};
use crate::report::{Report, Target};
use crate::rig::http::{Connection, Response};
use crate::rig::{self, Api, Dev, Levada};
use crate::workload::BUSY;

const FACTOR: f64 = 10.0;
/// Enough that slow answers do not lower the rate.
const CONNECTIONS: usize = 900;
const BURST: usize = 16;
const SEED: u8 = 7;

#[derive(Default)]
struct Answers {
    accepted: Vec<String>,
    refused: u64,
}

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let levada = levada.configured(pick("", "max_runs = 100"));
    levada.with_dev(&[BUSY.workflow], |dev| overload(dev, report))
}

fn overload(dev @ Dev { api, .. }: &Dev, report: &mut Report) -> Result<()> {
    let (peak, agent) = (rig::measure(api, BUSY)?.runs_per_second, dev.agent()?);
    let succeeded = || api.metric("runs_total{status=\"succeeded\"");
    let (before, mut answers, mut marks) = (succeeded()?, Answers::default(), Vec::new());
    // The first stretch fills the agent, and the others are measured.
    for _ in 0..3 {
        offer(api, peak * FACTOR, &mut answers)?;
        let answered = answers.accepted.len() as f64 + answers.refused as f64;
        marks.push((Instant::now(), succeeded()?, answered, agent.resident_mib()?));
    }
    let accepted = answers.accepted.len();
    ensure!(answers.refused > 0, "it was never full: it took {accepted} runs");
    for id in answers.accepted.iter().rev().step_by(100) {
        let run = api.json(&format!("/v1/runs/{id}?wait=true"))?;
        BUSY.check(SEED, run["output"].to_string().as_bytes())?;
    }
    while api.metric("active_runs")? > 0.0 {
        sleep(Duration::from_millis(100));
    }
    ensure!(succeeded()? - before == accepted as f64, "an accepted run did not succeed");

    let (first, last) = (marks[0], marks[2]);
    let seconds = (last.0 - first.0).as_secs_f64();
    report.row("offered", "runs/s", (last.2 - first.2) / seconds).beside("the peak", peak);
    let ended = report.row("ended", "runs/s", (last.1 - first.1) / seconds);
    ended.beside("the peak", peak).target(Target::RatioAtLeast(0.8));
    report.row("memory", "MiB", last.3).beside("when it was first full", first.3);
    Ok(())
}

/// Starts runs at a fixed rate for one stretch, and waits for none of them.
fn offer(api: &Api, rate: f64, answers: &mut Answers) -> Result<()> {
    let path = format!("/v1/workflows/{}/runs", BUSY.workflow);
    let request = api.post(&path, &BUSY.input(SEED));
    let mut connections = (0..CONNECTIONS).map(|_| api.connect()).collect::<Result<Vec<_>>>()?;
    let (began, gap) = (Instant::now(), Duration::from_secs_f64(1.0 / rate));
    let mut sent = 0;
    while began.elapsed() < seconds(15.0) {
        sleep((gap * sent as u32).saturating_sub(began.elapsed()));
        for _ in 0..BURST {
            let connection = &mut connections[sent % CONNECTIONS];
            if sent >= CONNECTIONS {
                answers.read(connection)?;
            }
            connection.send(&request)?;
            sent += 1;
        }
    }
    connections.iter_mut().take(sent).try_for_each(|connection| answers.read(connection))
}

impl Answers {
    fn read(&mut self, connection: &mut Connection) -> Result<()> {
        loop {
            let Some(Response { status, body }) = connection.receive()? else { continue };
            match status {
                429 => self.refused += 1,
                202 => self.accepted.extend(
                    serde_json::from_slice::<Value>(body)?["id"].as_str().map(str::to_owned),
                ),
                _ => bail!("status {status}: {}", String::from_utf8_lossy(body)),
            }
            return Ok(());
        }
    }
}
