//! A closed loop on one thread: each connection sends its next request when it has an answer.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::retry_on_intr;

use crate::http::{self, Connection};
use crate::levada::Dev;
use crate::samples::Samples;
use crate::workload::{SEEDS, Workload};

/// A connection, and the run that it is waiting for.
struct Lane {
    connection: Connection,
    seed: u8,
    sent: Instant,
}

pub struct Load {
    workload: Workload,
    /// One for each seed, written beforehand to keep formatting out of the timings.
    requests: Vec<(u8, Vec<u8>)>,
    sent_count: usize,
    lanes: Vec<Lane>,
}

impl Load {
    pub fn connect(dev: &Dev, workload: Workload) -> Result<Self> {
        let path = format!("/v1/workflows/{}/invoke", workload.workflow);
        let request = |seed| http::post(dev.address(), &path, dev.token(), &workload.input(seed));
        let lane = |_| {
            Ok(Lane { connection: Connection::open(dev.address())?, seed: 0, sent: Instant::now() })
        };
        Ok(Self {
            workload,
            requests: SEEDS.map(|seed| (seed, request(seed))).collect(),
            sent_count: 0,
            lanes: (0..workload.in_flight).map(lane).collect::<Result<_>>()?,
        })
    }

    /// Starts runs until both the time and the count are reached, then waits for the last ones.
    pub fn drive(&mut self, duration: Duration, fewest_runs: usize) -> Result<Samples> {
        let poller = epoll::create(CreateFlags::CLOEXEC)?;
        for (index, lane) in self.lanes.iter().enumerate() {
            let key = EventData::new_u64(index as u64);
            epoll::add(&poller, &lane.connection, key, EventFlags::IN)?;
        }
        let patience = http::PATIENCE.try_into()?;
        let mut events = Vec::with_capacity(self.lanes.len());
        let mut latencies_s = Vec::new();
        let mut waiting = self.lanes.len();

        let opened = Instant::now();
        for index in 0..waiting {
            self.send(index)?;
        }
        while waiting > 0 {
            retry_on_intr(|| epoll::wait(&poller, spare_capacity(&mut events), Some(&patience)))?;
            ensure!(!events.is_empty(), "no response in {:?}", http::PATIENCE);
            for event in events.drain(..) {
                let index = { event.data }.u64() as usize;
                let Some(latency) = self.receive(index)? else { continue };
                latencies_s.push(latency.as_secs_f64());
                if latencies_s.len() < fewest_runs || opened.elapsed() < duration {
                    self.send(index)?;
                } else {
                    waiting -= 1;
                }
            }
        }
        Ok(Samples { latencies_s, elapsed_s: opened.elapsed().as_secs_f64() })
    }

    fn send(&mut self, index: usize) -> Result<()> {
        let (seed, request) = &self.requests[self.sent_count % self.requests.len()];
        self.sent_count += 1;
        let lane = &mut self.lanes[index];
        lane.seed = *seed;
        lane.sent = Instant::now();
        lane.connection.send(request)
    }

    /// The run's latency, once its whole answer is in and is right.
    fn receive(&mut self, index: usize) -> Result<Option<Duration>> {
        let lane = &mut self.lanes[index];
        let Some(response) = lane.connection.receive()? else { return Ok(None) };
        let latency = lane.sent.elapsed();
        ensure!(
            response.status == 200,
            "status {}: {}",
            response.status,
            String::from_utf8_lossy(response.body)
        );
        self.workload.check(lane.seed, response.body)?;
        Ok(Some(latency))
    }
}
