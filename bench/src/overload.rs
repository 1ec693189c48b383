//! An agent that is offered ten times the runs that it can carry.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use crate::http::{self, Connection, Response};
use crate::idle::{find_agent, status_field};
use crate::levada::{Dev, Levada};
use crate::report::{Report, Row, Target};
use crate::rounds::on_levada;
use crate::workload::BUSY;

const FACTOR: f64 = 10.0;
/// Enough that slow answers do not lower the rate, and within the usual limit on open files.
const CONNECTIONS: usize = 900;
const BURST: usize = 16;
/// The first fills the agent, and the others are measured.
const STRETCH: Duration = Duration::from_secs(15);
const SEED: u8 = 7;

#[derive(Default)]
struct Answers {
    accepted: Vec<String>,
    refused: u64,
}

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    eprintln!("overload: about a minute and a half");
    levada.with_dev(&[BUSY.workflow], |dev| {
        let (peak, agent) = (on_levada(dev, BUSY)?.runs_per_second, find_agent(dev.id())?);
        let succeeded = || dev.metric("runs_total{status=\"succeeded\"");
        let (before, mut answers, mut marks) = (succeeded()?, Answers::default(), Vec::new());
        for _ in 0..3 {
            offer(dev, peak * FACTOR, &mut answers)?;
            let resident_mib = status_field(&agent, "VmRSS:").unwrap_or(0) as f64 / 1024.0;
            let answered = answers.accepted.len() as f64 + answers.refused as f64;
            marks.push((Instant::now(), succeeded()?, answered, resident_mib));
        }
        let accepted = answers.accepted.len();
        ensure!(answers.refused > 0, "the agent was never full: it took {accepted} runs, and at its peak ends {peak:.0} a second");
        for id in answers.accepted.iter().rev().step_by(100) {
            let run: Value = serde_json::from_str(&dev.get(&format!("/v1/runs/{id}?wait=true"))?)?;
            BUSY.check(SEED, run["output"].to_string().as_bytes())?;
        }
        while dev.metric("active_runs")? > 0.0 {
            sleep(Duration::from_millis(100));
        }
        ensure!(succeeded()? - before == answers.accepted.len() as f64, "an accepted run did not succeed");

        let (first, last) = (marks[0], marks[2]);
        let seconds = (last.0 - first.0).as_secs_f64();
        report.push(Row::plain("overload (offered)", "runs/s", (last.2 - first.2) / seconds, Some(peak), None));
        report.push(Row::plain("overload (ended)", "runs/s", (last.1 - first.1) / seconds, Some(peak), Some(Target::RatioOver(0.8))));
        report.push(Row::plain("overload (memory)", "MiB", last.3, Some(first.3), None));
        report.note("The peer of `overload` is the peak with 32 in flight, and for memory the agent 30 s before.");
        Ok(())
    })
}

/// Starts runs at a fixed rate for one stretch, and waits for none of them.
fn offer(dev: &Dev, rate: f64, answers: &mut Answers) -> Result<()> {
    let path = format!("/v1/workflows/{}/runs", BUSY.workflow);
    let request = http::post(dev.address(), &path, dev.token(), &BUSY.input(SEED));
    let mut connections =
        (0..CONNECTIONS).map(|_| Connection::open(dev.address())).collect::<Result<Vec<_>>>()?;
    let (began, gap) = (Instant::now(), Duration::from_secs_f64(1.0 / rate));
    let mut sent = 0;
    while began.elapsed() < STRETCH {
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
