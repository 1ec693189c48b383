//! One instance from its start to its removal, as a task.

use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use levada_engine::{Call, CallId, Lease, Outcome};
use levada_proto::{Failure, FailureKind};
use levada_runtime::{Exit, Runtime, Sandbox};
use levada_workflow::Function;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::backlog::{Backlog, Calls};
use super::desk::{Order, Turn};
use super::launching::Launched;
use super::line::Line;
use super::output::Output;
use super::wire::message::broken;
use super::{InstanceId, Packages};
use crate::catalog::Version;
use crate::memory::{Gauge, Warden};
use crate::rates::Rates;
use crate::recorder::Recorder;
use crate::scheduler::Polling;
use crate::secrets::Secrets;

/// A runtime that takes longer than this was pulling an image, which the next start will not do.
const USUAL_LAUNCH: Duration = Duration::from_millis(500);
/// How long after its socket closed an instance may take to exit, and the reverse.
const LAST_WORDS: Duration = Duration::from_secs(4);
/// How long a stop waits for a launch to end. An agent that exits sooner leaves half a container.
const LAUNCH_GRACE: Duration = Duration::from_secs(4);
/// The most by which an instance's reading of a lease can differ from the agent's.
const CLOCK_SLACK: Duration = Duration::from_millis(50);

/// What every instance on this node is started with.
pub(crate) struct Site {
    pub runtime: Runtime,
    pub warden: Arc<Warden>,
    pub secrets: Arc<Secrets>,
    pub rates: Arc<Rates>,
    pub recorder: Arc<Recorder>,
    pub packages: Packages,
    pub polling: Polling,
    pub node_name: String,
    pub sdk_dir: PathBuf,
    pub instances_dir: PathBuf,
    pub report: Box<dyn Fn(InstanceId, Report) + Send + Sync>,
}

pub(crate) enum Report {
    Started {
        took: Duration,
    },
    StartFailed(Box<Failure>),
    Answered {
        call: CallId,
        outcome: Outcome,
        peak_bytes: Option<u64>,
        /// If the instance says.
        took: Option<Duration>,
    },
    /// It has not begun this call, whose lease has run out.
    Lapsed(CallId),
    /// They were given ahead, and have waited too long.
    GivenBack(Vec<CallId>),
    /// With no failure if it had not been given its call.
    Lost(Option<Box<Failure>>),
    /// Its call was refused memory that had been reclaimed, and must run again.
    Squeezed,
    /// A secret has changed, so another instance must take its call.
    Outdated,
    /// The process of an `exec` call has started.
    Begun(CallId),
    /// Not of the instance, but of its function's `rate`.
    Gate(super::gates::Opening),
    /// Its own last report.
    Gone,
}

pub(super) struct Life {
    pub id: InstanceId,
    pub site: Arc<Site>,
    pub version: Arc<Version>,
    pub function: usize,
}

/// Why an instance's conversation ended.
enum Ending {
    Stopped,
    Reported(Report),
    Broke(io::Error),
}

impl Life {
    /// `stop` is dropped to end the instance at once.
    pub async fn run(self, calls: Calls, mut stop: oneshot::Receiver<()>) {
        let dir = self.site.instances_dir.join(self.id.0.to_string());
        let began = Instant::now();
        let (outage, given_up) = (OnceLock::new(), CancellationToken::new());
        let mut launch = pin!(self.patiently(|| self.launch(&dir), &dir, &outage, &given_up));
        let (launched, grace) = tokio::select! {
            launched = timeout(self.function().start_timeout, &mut launch) => {
                (launched.ok(), Duration::ZERO)
            }
            _ = &mut stop => (None, LAUNCH_GRACE),
        };
        match launched {
            Some(Ok(mut launched)) => match launched.running.take() {
                Some(running) => {
                    self.serve(&launched, running, began.elapsed().min(USUAL_LAUNCH), calls, stop)
                        .await
                }
                None => Box::pin(self.serve_by_exec(&launched, calls, stop)).await,
            },
            Some(Err(cause)) => {
                let message = format!("cannot start an instance: {cause}");
                self.report(Report::StartFailed(Failure::new(FailureKind::Crashed, message)));
            }
            None => {
                // A launch cannot be cut short cleanly, so it goes on, in the end with nobody waiting.
                given_up.cancel();
                let mut failure = self.while_loading(self.too_slow());
                failure.message.extend(outage.get().map(|outage| format!(": {outage}")));
                self.report(Report::StartFailed(failure));
                let mut undo = pin!(async {
                    if let Ok(Launched { running: Some((_, sandbox, _)), .. }) = launch.await {
                        sandbox.remove().await;
                    }
                    _ = tokio::fs::remove_dir_all(&dir).await;
                });
                let is_undone = timeout(grace, &mut undo).await.is_ok();
                self.report(Report::Gone);
                if !is_undone {
                    undo.await;
                }
                return;
            }
        }
        _ = tokio::fs::remove_dir_all(&dir).await;
        self.report(Report::Gone);
    }

    async fn serve(
        &self,
        launched: &Launched,
        (mut line, mut sandbox, mut output): (Line, Sandbox, Output),
        launch_time: Duration,
        calls: Calls,
        stop: oneshot::Receiver<()>,
    ) {
        let gauge = self.site.warden.measure(&self.version, self.function, &sandbox);
        // The SDK builds a result in its own memory, so a larger one is meant to fill the agent's.
        let max_return_bytes =
            sandbox.memory().map_or(usize::MAX, |_| self.function().memory_bytes as usize);
        let mut progress =
            Progress { gauge, pid: sandbox.pid(), max_return_bytes, launch_time, loaded: false };
        let exited = async {
            sandbox.exited().await;
            // What it sent before it exited is still to be read.
            sleep(Duration::from_millis(100)).await;
        };
        let ending = tokio::select! {
            biased;
            ending = self.converse(launched, &mut line, &output, &mut progress, calls) => {
                ending.unwrap_or_else(Ending::Broke)
            }
            _ = stop => Ending::Stopped,
            () = exited => Ending::Broke(io::ErrorKind::UnexpectedEof.into()),
        };
        let was_delivered = line.hang_up();
        match ending {
            Ending::Stopped => {}
            Ending::Reported(report) => self.report(report),
            Ending::Broke(_) if progress.loaded && !was_delivered => {
                self.report(Report::Lost(None))
            }
            Ending::Broke(_) if progress.gauge.was_squeezed() => self.report(Report::Squeezed),
            Ending::Broke(error) => {
                let peak = progress.gauge.take_peak();
                let failure =
                    explain(error, &mut sandbox, &mut output, self.function(), peak).await;
                self.report(match progress.loaded {
                    true => Report::Lost(Some(failure)),
                    false => Report::StartFailed(self.while_loading(failure)),
                });
            }
        }
        sandbox.remove().await;
        output.finish().await;
    }

    async fn converse(
        &self,
        launched: &Launched,
        line: &mut Line,
        output: &Output,
        progress: &mut Progress,
        calls: Calls,
    ) -> io::Result<Ending> {
        let (began, load) =
            (Instant::now(), line.open(progress.pid, progress.max_return_bytes, output));
        let too_slow = |_| Ok(Err(self.too_slow()));
        if let Err(failure) =
            timeout(self.function().start_timeout, load).await.unwrap_or_else(too_slow)?
        {
            let failure = self.while_loading(launched.mask.failure(failure));
            return Ok(Ending::Reported(Report::StartFailed(failure)));
        }
        progress.loaded = true;
        output.catch_up();
        // What loading took at its height says nothing of a call.
        progress.gauge.take_peak();
        self.report(Report::Started { took: progress.launch_time + began.elapsed() });
        let mut backlog = Backlog::new(self, launched, output, line.desk(), calls);
        // Calls that had ended when the memory was last found in order.
        let mut vouched = 0;
        loop {
            let (call, turn) = match backlog.pop() {
                Some(next) => next,
                None => tokio::select! {
                    biased;
                    () = line.disturbed() => return Err(io::ErrorKind::UnexpectedEof.into()),
                    call = backlog.receive() => match call {
                        Some(call) => (call, None),
                        None => return Ok(Ending::Stopped),
                    },
                },
            };
            if turn.is_none() && self.is_outdated(launched) {
                return Ok(Ending::Reported(Report::Outdated));
            }
            progress.gauge.begin_call();
            output.begin_call(&call);
            let outcome = self.see_through(&call, turn, line, &mut backlog).await?;
            output.end_call(line.may_have_printed());
            let Some(outcome) = outcome else {
                progress.gauge.end_call();
                self.report(Report::Lapsed(call.id));
                continue;
            };
            if vouched > 0 {
                vouched -= 1;
            } else {
                vouched = backlog.answered();
                if progress.gauge.was_squeezed() {
                    // It may have swallowed the error, so neither its answer nor its state is trusted.
                    return Ok(Ending::Reported(Report::Squeezed));
                }
            }
            let (id, peak_bytes) = (call.id, Some(progress.gauge.end_call()));
            // First, so that its arguments' buffers are free for the next call.
            drop(call);
            let outcome = outcome.map_err(|failure| launched.mask.failure(failure));
            self.report(Report::Answered { call: id, outcome, peak_bytes, took: line.took() });
        }
    }

    /// `turn` is the call's, if it was posted ahead. None if its lease ran out before it began.
    async fn see_through(
        &self,
        call: &Call,
        mut turn: Option<Turn>,
        line: &mut Line,
        backlog: &mut Backlog<'_>,
    ) -> io::Result<Option<Outcome>> {
        loop {
            let (was_ahead, lease) = (turn.is_some(), call.lease.as_ref().map(Lease::until));
            if !was_ahead && !self.may_begin(call) {
                return Ok(None);
            }
            if !was_ahead && !line.has_buffers_to_forget() {
                turn = backlog.post(Order::Now, call);
            }
            let outcome = tokio::select! {
                biased;
                outcome = line.call(call, turn) => outcome?,
                never = backlog.tend(turn) => match never {},
            };
            let has_lapsed = |until| self.site.recorder.origin.elapsed() + CLOCK_SLACK >= until;
            match outcome {
                Some(outcome) => return Ok(Some(outcome)),
                None if was_ahead || lease.is_some_and(has_lapsed) || !self.may_begin(call) => {
                    backlog.forget_turns()
                }
                None => return Err(broken("it skipped its call")),
            }
            turn = None;
        }
    }

    pub fn may_begin(&self, call: &Call) -> bool {
        call.lease.is_none() || call.may_begin(self.site.recorder.origin.elapsed())
    }

    pub fn is_outdated(&self, launched: &Launched) -> bool {
        self.site.secrets.revisions(&self.function().secrets) != launched.revisions
    }

    fn too_slow(&self) -> Box<Failure> {
        let limit = self.function().start_timeout;
        Failure::new(
            FailureKind::Timeout,
            format!("it took longer than its `start_timeout` of {limit:?}"),
        )
    }

    fn while_loading(&self, mut failure: Box<Failure>) -> Box<Failure> {
        failure.message =
            format!("cannot load `{}`: {}", self.function().program(), failure.message);
        failure
    }

    pub fn function(&self) -> &Function {
        &self.version.workflow.functions[self.function]
    }

    pub fn report(&self, report: Report) {
        (self.site.report)(self.id, report);
    }
}

/// What must outlast a conversation that is cut short.
struct Progress {
    gauge: Arc<Gauge>,
    pid: Option<u32>,
    max_return_bytes: usize,
    launch_time: Duration,
    loaded: bool,
}

async fn explain(
    error: io::Error,
    sandbox: &mut Sandbox,
    output: &mut Output,
    function: &Function,
    peak_bytes: Option<u64>,
) -> Box<Failure> {
    if error.kind() == io::ErrorKind::InvalidData {
        return crashed(format!("broke the protocol: {error}"));
    }
    let Ok(exit) = timeout(LAST_WORDS, sandbox.exited()).await else {
        return crashed(format!("can no longer be reached: {error}"));
    };
    output.finish().await;
    Box::new(Failure { trace: output.tail(), ..*died(exit, function, peak_bytes) })
}

pub(super) fn died(exit: Exit, function: &Function, peak_bytes: Option<u64>) -> Box<Failure> {
    if exit != Exit::OutOfMemory {
        return crashed(exit);
    }
    let limit = function.memory_bytes >> 20;
    let reached = peak_bytes.map(|peak| format!("; it had reached {} MiB", peak >> 20));
    let message = format!(
        "the instance needed more than its `memory` of {limit} MiB{}",
        reached.unwrap_or_default()
    );
    Failure::new(FailureKind::OutOfMemory, message)
}

fn crashed(what: impl std::fmt::Display) -> Box<Failure> {
    Failure::new(FailureKind::Crashed, format!("the instance {what}"))
}
