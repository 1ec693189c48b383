//! An agent that is offered ten times the runs that it can carry.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use crate::effort::{pick, seconds};
use crate::report::{Report, Target};
use crate::rig::http::{Connection, Response};
use crate::rig::{self, Api, Dev, Levada};
use crate::samples::Figure;
use crate::workload::BUSY;

const FACTOR: f64 = 10.0;
/// Enough that slow answers do not lower the rate.
const CONNECTIONS: usize = 900;
const BURST: usize = 16;
const SEED: u8 = 7;
const BETWEEN_PROBES: Duration = Duration::from_millis(10);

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
    let mut times_ms = [Vec::new(), Vec::new()];
    // The first stretch fills the agent, and the others are measured.
    for _ in 0..3 {
        scope(|scope| {
            let timing = scope.spawn(|| time_answers(api, &mut times_ms));
            offer(api, peak * FACTOR, &mut answers)?;
            let timed = timing.join().expect("it does not panic")?;
            answers.accepted.extend(timed.accepted);
            answers.refused += timed.refused;
            anyhow::Ok(())
        })?;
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
    ended.beside("the peak", peak).target(Target::RatioAtLeast(0.9));
    report.row("memory", "MiB", last.3).beside("when it was first full", first.3);
    for (status, times_ms) in ["202", "429"].iter().zip(times_ms).filter(|it| !it.1.is_empty()) {
        let times = Figure::of_runs(&times_ms);
        let row = report.row(format!("a {status}, p99"), "ms", times.p99_ms.unwrap_or_default());
        row.beside("the median", times.value).target(Target::Under(50.0));
    }
    Ok(())
}

/// Starts one run at a time for one stretch, and adds to the times of the 202s and of the 429s.
fn time_answers(api: &Api, times_ms: &mut [Vec<f64>; 2]) -> Result<Answers> {
    let (mut connection, mut answers, began) = (api.connect()?, Answers::default(), Instant::now());
    while began.elapsed() < stretch() {
        let (sent, refused) = (Instant::now(), answers.refused);
        connection.send(&request(api))?;
        answers.read(&mut connection)?;
        times_ms[usize::from(answers.refused > refused)].push(sent.elapsed().as_secs_f64() * 1e3);
        sleep(BETWEEN_PROBES);
    }
    Ok(answers)
}

fn stretch() -> Duration {
    seconds(15.0)
}

fn request(api: &Api) -> Vec<u8> {
    api.post(&format!("/v1/workflows/{}/runs", BUSY.workflow), &BUSY.input(SEED))
}

/// Starts runs at a fixed rate for one stretch, and waits for none of them.
fn offer(api: &Api, rate: f64, answers: &mut Answers) -> Result<()> {
    let request = request(api);
    let mut connections = (0..CONNECTIONS).map(|_| api.connect()).collect::<Result<Vec<_>>>()?;
    let (began, gap) = (Instant::now(), Duration::from_secs_f64(1.0 / rate));
    let mut sent = 0;
    while began.elapsed() < stretch() {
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
