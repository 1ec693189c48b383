//! Serves many calls at once on one instance, each on a lane of its own.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use levada_dispatch::Report;
use levada_engine::{Call, Outcome};
use levada_memory::InstanceMemory;
use tokio::sync::Mutex;

use crate::connection::Lane;
use crate::health::{Condition, Health};
use crate::instance::{Inbox, Instance};
use crate::launch::Launched;
use crate::native::message::broken;
use crate::native::session::Session;
use crate::native::socket::Socket;
use crate::output::Output;

impl Instance {
    /// Serves calls until the instance is stopped or breaks. Returns true if it ran out of memory.
    pub async fn share(
        &self,
        launched: &Launched,
        (socket, session, lanes): (&mut Socket, &Session, &mut Vec<Arc<Mutex<Lane>>>),
        output: &Output,
        (memory, mut health): (&InstanceMemory, Health),
        mut calls: Inbox,
    ) -> io::Result<bool> {
        let (socket, mut running, mut free) =
            (Mutex::new(socket), FuturesUnordered::new(), Vec::new());
        loop {
            tokio::select! {
                call = calls.next_call() => {
                    let Some(call) = call else { return Ok(false) };
                    let is_outdated = self.is_outdated(launched);
                    if is_outdated || !self.may_begin(&call) {
                        is_outdated.then(|| self.report(Report::Retiring));
                        self.report(Report::Declined(call.id));
                        continue;
                    }
                    let lane = free.pop().unwrap_or_else(|| {
                        let session = session.for_lane(lanes.len() as u64 + 1);
                        lanes.push_mut(Arc::new(Mutex::new(Lane { socket: None, session }))).clone()
                    });
                    output.begin_shared_call(&call);
                    running.push(self.run_on(lane, call, &socket, output));
                }
                Some(ended) = running.next() => {
                    let (lane, call, began, outcome) = ended?;
                    let peak = memory.end_last_call();
                    match health.after_call(began, outcome.is_err(), peak) {
                        Condition::OutOfMemory => return Ok(true),
                        Condition::Worn => self.report(Report::Retiring),
                        Condition::Sound => {}
                    }
                    output.end_shared_call(call.id);
                    free.push(lane);
                    self.report(Report::Answered { call: call.id, outcome, peak_bytes: Some(peak), took: None });
                }
            }
        }
    }

    async fn run_on(
        &self,
        lane: Arc<Mutex<Lane>>,
        call: Arc<Call>,
        first_socket: &Mutex<&mut Socket>,
        output: &Output,
    ) -> io::Result<(Arc<Mutex<Lane>>, Arc<Call>, Instant, Outcome)> {
        let (began, mut own) = (Instant::now(), lane.lock().await);
        let Lane { socket, session } = &mut *own;
        self.overseer.begin_call(&call);
        let socket = match socket {
            Some(socket) => socket,
            None => socket.insert(first_socket.lock().await.open_lane().await?),
        };
        session.output = Some(output.for_call(&call));
        let outcome = session
            .call(socket, &call, None)
            .await?
            .ok_or_else(|| broken("it skipped its call"))?;
        session.output = None;
        self.overseer.end_call(call.id);
        drop(own);
        let outcome = match outcome {
            Ok(value) => Ok(value),
            Err(failure) => Err(Box::pin(output.mask().failure(failure)).await),
        };
        Ok((lane, call, began, outcome))
    }
}
