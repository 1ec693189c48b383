//! Serves calls on a long-lived instance, until it is stopped or breaks.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use levada_cgroup::Memory;
use levada_dispatch::Report;
use levada_engine::{Call, Lease, Outcome};
use levada_memory::InstanceMemory;
use levada_runtime::{Exit, Sandbox};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::connection::Connection;
use crate::failures::{died, explain, start_timed_out, while_loading};
use crate::health::{Condition, Health};
use crate::instance::{Inbox, Instance};
use crate::launch::Launched;
use crate::native::message::broken;
use crate::native::ring::{self, Order, Slot};
use crate::output::Output;
use crate::pipeline::Pipeline;
use crate::waiting::Waiting;

/// The most by which an instance's reading of a lease can differ from the agent's.
const CLOCK_SLACK: Duration = Duration::from_millis(50);

/// Why an instance stopped serving.
enum Ending {
    Stopped,
    Reported(Report),
    Broke(io::Error),
}

impl Instance {
    /// Serves calls, and returns when the instance has been removed. Dropping the sender of `stop`
    /// ends the instance at once.
    pub async fn serve(
        &self,
        launched: &Launched,
        (mut connection, mut sandbox, mut output): (Connection, Sandbox, Output),
        launch_time: Duration,
        calls: Inbox,
        stop: oneshot::Receiver<()>,
    ) {
        let memory = self.measure_memory(&sandbox);
        let (id, shard) = (self.id, self.shard.clone());
        let tell = move |limit_bytes, is_paused| {
            (shard.report)(id, Report::Memory { limit_bytes, is_paused })
        };
        let _following = AbortOnDropHandle::new(tokio::spawn(memory.clone().follow(tell)));
        self.overseer.watch(&sandbox);
        // The SDK builds a result in its own memory, so a larger one is meant to fill the agent's.
        let max_return_bytes =
            sandbox.memory().map_or(usize::MAX, |_| self.function().memory_bytes as usize);
        let mut progress = Progress {
            memory,
            cgroup: sandbox.memory(),
            pid: sandbox.pid(),
            max_return_bytes,
            launch_time,
            loaded: false,
        };
        let exited = async {
            sandbox.exited().await;
            // What it sent before it exited is still to be read.
            sleep(Duration::from_millis(100)).await;
        };
        let ending = tokio::select! {
            biased;
            ending = self.serve_calls(launched, &mut connection, &output, &mut progress, calls) => {
                ending.unwrap_or_else(Ending::Broke)
            }
            _ = stop => Ending::Stopped,
            () = exited => Ending::Broke(io::ErrorKind::UnexpectedEof.into()),
        };
        let was_delivered = connection.hang_up();
        match ending {
            Ending::Stopped => {}
            Ending::Reported(report) => self.report(report),
            Ending::Broke(_) if progress.loaded && !was_delivered => {
                self.report(Report::Lost(None))
            }
            Ending::Broke(_) if progress.memory.has_hit_lowered_limit(true) => {
                self.report(Report::HitLoweredLimit)
            }
            Ending::Broke(error) => {
                let peak = progress.memory.take_peak();
                let failure =
                    explain(error, &mut sandbox, &mut output, self.function(), peak).await;
                self.report(match progress.loaded {
                    true => Report::Lost(Some(failure)),
                    false => Report::StartFailed(while_loading(self.function(), failure)),
                });
            }
        }
        sandbox.remove().await;
        output.finish().await;
    }

    /// Has the instance load its function, and then runs each call and reports its answer.
    async fn serve_calls(
        &self,
        launched: &Launched,
        connection: &mut Connection,
        output: &Output,
        progress: &mut Progress,
        calls: Inbox,
    ) -> io::Result<Ending> {
        let (began, load) =
            (Instant::now(), connection.open(progress.pid, progress.max_return_bytes, output));
        let too_slow = |_| Ok(Err(start_timed_out(self.function())));
        if let Err(failure) =
            timeout(self.function().start_timeout, load).await.unwrap_or_else(too_slow)?
        {
            let failure = while_loading(self.function(), launched.mask.failure(failure).await);
            return Ok(Ending::Reported(Report::StartFailed(failure)));
        }
        progress.loaded = true;
        output.catch_up();
        // The peak while it loaded says nothing of a call.
        progress.memory.take_peak();
        progress.memory.allow_lowering();
        let function = self.function();
        let is_shared = function.calls_per_instance > 1 && connection.lanes().is_some();
        self.overseer.connect(connection.open_control().await?, &launched.mask, is_shared)?;
        if ring::is_offered(function) {
            connection.open_ring(&self.shard).await?;
        }
        if function.calls_per_instance > 1 && !is_shared {
            self.report(Report::CannotShare);
        }
        self.report(Report::Started { took: progress.launch_time + began.elapsed() });
        let mut health = Health::new(progress.cgroup.clone(), function.memory_bytes);
        let out_of_memory =
            |peak| Ending::Reported(Report::Lost(Some(died(Exit::OutOfMemory, function, peak))));
        if let Some(lanes) = connection.lanes().filter(|_| is_shared) {
            let has_run_out =
                Box::pin(self.share(launched, lanes, output, (&progress.memory, health), calls));
            return Ok(if has_run_out.await? { out_of_memory(None) } else { Ending::Stopped });
        }
        let mut pipeline = Pipeline::new(self, launched, output, connection, calls);
        // How many of the next calls had already ended when the memory was last found in order.
        let mut already_checked = 0;
        let mut waiting = Waiting::new(progress.pid);
        loop {
            let (call, slot) = match pipeline.pop() {
                Some(next) => next,
                None => tokio::select! {
                    biased;
                    () = connection.wait_for_activity() => return Err(io::ErrorKind::UnexpectedEof.into()),
                    call = pipeline.receive() => match call {
                        Some(call) => (call, None),
                        None => return Ok(Ending::Stopped),
                    },
                },
            };
            let has_room = progress.memory.begin_call();
            if slot.is_none() && (!has_room || self.is_outdated(launched)) {
                return Ok(Ending::Reported(Report::Outdated));
            }
            output.begin_call(&call);
            let began = Instant::now();
            self.overseer.begin_call(&call);
            let outcome = self.run_call(&call, slot, connection, &mut pipeline).await?;
            self.overseer.end_call(call.id);
            output.end_call(connection.may_have_printed());
            let Some(outcome) = outcome else {
                progress.memory.end_call();
                self.report(Report::Declined(call.id));
                continue;
            };
            if already_checked > 0 {
                already_checked -= 1;
            } else {
                already_checked = pipeline.answered();
                if progress.memory.has_hit_lowered_limit(outcome.is_err()) {
                    // The function may have swallowed the error, so neither its answer nor its
                    // state is trusted.
                    return Ok(Ending::Reported(Report::HitLoweredLimit));
                }
            }
            let (id, peak) = (call.id, progress.memory.end_call());
            match health.after_call(began, outcome.is_err(), peak) {
                Condition::OutOfMemory => return Ok(out_of_memory(Some(peak))),
                Condition::Worn => launched.is_worn.store(true, Ordering::Relaxed),
                Condition::Sound => {}
            }
            if let Some(percent) = waiting.after_call(began) {
                (self.version.note_waiting)(self.function, percent);
            }
            // The call is dropped first, so that its arguments' buffers are free for the next one.
            drop(call);
            let outcome = match outcome {
                Ok(value) => Ok(value),
                Err(failure) => Err(Box::pin(launched.mask.failure(failure)).await),
            };
            self.report(Report::Answered {
                call: id,
                outcome,
                peak_bytes: Some(peak),
                took: connection.took(),
            });
        }
    }

    /// Runs a call, which has a `slot` already if it was pipelined. Returns None if its lease ran
    /// out before it began.
    async fn run_call(
        &self,
        call: &Call,
        mut slot: Option<Slot>,
        connection: &mut Connection,
        pipeline: &mut Pipeline<'_>,
    ) -> io::Result<Option<Outcome>> {
        loop {
            let (was_pipelined, lease) = (slot.is_some(), call.lease.as_ref().map(Lease::until));
            if !was_pipelined && !self.may_begin(call) {
                return Ok(None);
            }
            if !was_pipelined && !connection.has_buffers_to_forget() {
                slot = pipeline.post(Order::Now, call);
            }
            let outcome = tokio::select! {
                biased;
                outcome = connection.call(call, slot) => outcome?,
                never = pipeline.maintain(slot) => match never {},
            };
            let has_expired = |until| self.shard.origin.elapsed() + CLOCK_SLACK >= until;
            match outcome {
                Some(outcome) => return Ok(Some(outcome)),
                None if was_pipelined
                    || lease.is_some_and(has_expired)
                    || !self.may_begin(call) =>
                {
                    pipeline.forget_slots()
                }
                None => return Err(broken("it skipped its call")),
            }
            slot = None;
        }
    }
}

/// The state that is still needed when serving is cut short.
struct Progress {
    memory: Arc<InstanceMemory>,
    cgroup: Option<Arc<Memory>>,
    pid: Option<u32>,
    max_return_bytes: usize,
    launch_time: Duration,
    loaded: bool,
}
