//! Runs of one workload, from one thread. Every result is checked.

use std::num::NonZero;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Api;
use super::http::{Connection, PATIENCE, Poller};
use crate::effort::{pick, seconds};
use crate::samples::{Samples, Summary};
use crate::workload::{SEEDS, Workload};

pub fn warm_up_time() -> Duration {
    seconds(0.5)
}

pub fn measuring_time() -> Duration {
    seconds(1.0)
}

/// One round, after its warm-up.
pub fn measure(api: &Api, workload: Workload) -> Result<Summary> {
    let mut load = Load::connect(api, workload)?;
    load.drive(warm_up_time(), pick(5, 1))?;
    Ok(load.drive(measuring_time(), pick(5, 1))?.summary())
}

/// A connection, and the run that it is waiting for.
struct Client {
    connection: Connection,
    seed: u8,
    began: Instant,
}

pub struct Load {
    workload: Workload,
    /// One for each seed, written beforehand to keep formatting out of the timings.
    requests: Vec<(u8, Vec<u8>)>,
    sent_count: usize,
    clients: Vec<Client>,
}

impl Load {
    pub fn connect(api: &Api, workload: Workload) -> Result<Self> {
        let request = |seed| (seed, api.invocation(workload.workflow, &workload.input(seed)));
        let client = |_| Ok(Client { connection: api.connect()?, seed: 0, began: Instant::now() });
        Ok(Self {
            workload,
            requests: SEEDS.map(request).collect(),
            sent_count: 0,
            clients: (0..workload.in_flight).map(client).collect::<Result<_>>()?,
        })
    }

    /// Each connection sends again when it has an answer, until both the time and the count are reached.
    pub fn drive(&mut self, duration: Duration, fewest_runs: usize) -> Result<Samples> {
        let mut poller = Poller::of(self.clients.iter().map(|client| &client.connection))?;
        let mut latencies_s = Vec::new();
        let mut waiting = self.clients.len();

        let opened = Instant::now();
        for index in 0..waiting {
            self.send(index, Instant::now())?;
        }
        while waiting > 0 {
            for index in poller.wait()? {
                let Some(latency) = self.receive(index)? else { continue };
                latencies_s.push(latency.as_secs_f64());
                if latencies_s.len() < fewest_runs || opened.elapsed() < duration {
                    std::thread::sleep(self.workload.pause);
                    self.send(index, Instant::now())?;
                } else {
                    waiting -= 1;
                }
            }
        }
        Ok(Samples { latencies_s, elapsed_s: opened.elapsed().as_secs_f64() })
    }

    /// At a fixed rate, however slow the answers. A run's time counts from when it was due.
    pub fn pace(&mut self, duration: Duration, runs_per_second: f64) -> Result<Samples> {
        rustix::thread::set_current_timer_slack(Some(NonZero::<u64>::MIN))?;
        let mut poller = Poller::of(self.clients.iter().map(|client| &client.connection))?;
        let mut free = Vec::from_iter(0..self.clients.len());
        let runs = (duration.as_secs_f64() * runs_per_second).ceil() as usize;
        let (mut latencies_s, mut sent) = (Vec::with_capacity(runs), 0);

        let opened = Instant::now();
        while latencies_s.len() < runs {
            let due = opened + Duration::from_secs_f64(sent as f64 / runs_per_second);
            let may_send = sent < runs && !free.is_empty();
            if let Some(index) = free.pop_if(|_| may_send && due <= Instant::now()) {
                self.send(index, due)?;
                sent += 1;
                continue;
            }
            if may_send && !poller.is_readable_by(due)? {
                continue;
            }
            for index in poller.wait()? {
                let Some(latency) = self.receive(index)? else { continue };
                ensure!(latency < PATIENCE, "it does not keep up with {runs_per_second:.0} runs/s");
                latencies_s.push(latency.as_secs_f64());
                free.push(index);
            }
        }
        rustix::thread::set_current_timer_slack(None)?;
        Ok(Samples { latencies_s, elapsed_s: opened.elapsed().as_secs_f64() })
    }

    fn send(&mut self, index: usize, began: Instant) -> Result<()> {
        let (seed, request) = &self.requests[self.sent_count % self.requests.len()];
        self.sent_count += 1;
        let client = &mut self.clients[index];
        (client.seed, client.began) = (*seed, began);
        client.connection.send(request)
    }

    /// The run's latency, once its whole answer is in and is right.
    fn receive(&mut self, index: usize) -> Result<Option<Duration>> {
        let client = &mut self.clients[index];
        let Some(response) = client.connection.receive()? else { return Ok(None) };
        let latency = client.began.elapsed();
        self.workload.check(client.seed, response.success()?)?;
        Ok(Some(latency))
    }
}
