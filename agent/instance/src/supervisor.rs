//! The task that follows one instance from its launch to its removal.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use levada_dispatch::{DeviceId, InstanceId, Report};
use levada_engine::{Call, CallId};
use levada_memory::Booking;
use levada_proto::{Failure, FailureKind};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::context::{InstanceContext, ShardLink};
use crate::failures::{start_timed_out, while_loading};
use crate::instance::{Command, Inbox, Instance};
use crate::launch::Launched;
use crate::overseer::Overseer;
use crate::version::LoadedVersion;

/// The cap on a launch's reported time. A longer launch was pulling an image, which the next will
/// not do.
const USUAL_LAUNCH: Duration = Duration::from_millis(500);
/// How long a stop waits for a launch to end. An agent that exits sooner leaves half a container.
const LAUNCH_GRACE: Duration = Duration::from_secs(4);
/// How long a start waits quietly for the memory of an instance that has just gone.
const BOOKING_PATIENCE: Duration = Duration::from_millis(50);

/// The handle of an instance's task, whose last report is `Gone`.
pub struct Supervisor {
    commands: mpsc::UnboundedSender<Command>,
    overseer: Arc<Overseer>,
    _overseeing: AbortOnDropHandle<()>,
    /// Dropped to end the instance at once.
    stop: Option<oneshot::Sender<()>>,
}

impl Supervisor {
    pub fn start(
        context: Arc<InstanceContext>,
        shard: Arc<ShardLink>,
        id: InstanceId,
        version: Arc<LoadedVersion>,
        function: usize,
        devices: Vec<DeviceId>,
    ) -> Self {
        let ((commands, inbox), (stop, mut stopped)) =
            (mpsc::unbounded_channel(), oneshot::channel());
        let grace = version.workflow.functions[function].grace;
        let overseer = Arc::new(Overseer::new(id, shard.clone(), grace));
        let _overseeing = AbortOnDropHandle::new(tokio::spawn(overseer.clone().run()));
        let own_overseer = overseer.clone();
        tokio::spawn(async move {
            let full_bytes = version.workflow.functions[function].memory_bytes;
            let report = |report| (shard.report)(id, report);
            let booking = tokio::select! {
                biased;
                booking = book(&context, full_bytes, report) => booking,
                _ = &mut stopped => return report(Report::Gone),
            };
            let overseer = own_overseer;
            let instance =
                Instance { id, context, shard, version, function, devices, overseer, booking };
            instance.supervise(Inbox(inbox), stopped).await;
        });
        Self { commands, overseer, _overseeing, stop: Some(stop) }
    }

    /// Has the instance run a call, after those that it already has.
    pub fn deliver(&self, call: Arc<Call>) {
        _ = self.commands.send(Command::Run(call));
    }

    /// Has the instance give back the pipelined calls that it has not begun.
    pub fn withdraw(&self) {
        _ = self.commands.send(Command::Withdraw);
    }

    /// Tells a call that it is cancelled, and interrupts it when half of its `grace` is gone.
    pub fn cancel(&self, call: CallId) {
        self.overseer.cancel(call);
    }

    /// Has the instance report how much of its calls' time it wants a core.
    pub fn sample(&self) {
        tokio::spawn(self.overseer.clone().sample());
    }

    pub fn stop(&mut self) {
        self.stop = None;
    }
}

/// Books a new instance's memory. If others have grown into that, the scaler is told to free some.
async fn book(
    context: &InstanceContext,
    limit_bytes: u64,
    report: impl Fn(Report),
) -> Arc<Booking> {
    let mut booking = pin!(context.memory.book(limit_bytes));
    if let Ok(booking) = timeout(BOOKING_PATIENCE, &mut booking).await {
        return booking;
    }
    report(Report::Memory { limit_bytes, is_paused: true });
    let booking = booking.await;
    report(Report::Memory { limit_bytes, is_paused: false });
    booking
}

impl Instance {
    async fn supervise(self, inbox: Inbox, mut stop: oneshot::Receiver<()>) {
        let dir = self.context.instances_dir.join(self.id.0.to_string());
        let (began, function) = (Instant::now(), self.function());
        let (outage, given_up) = (OnceLock::new(), CancellationToken::new());
        let mut launch = pin!(self.retry_in_outage(|| self.launch(&dir), &dir, &outage, &given_up));
        let (launched, grace) = tokio::select! {
            launched = timeout(function.start_timeout, &mut launch) => (launched.ok(), Duration::ZERO),
            _ = &mut stop => (None, LAUNCH_GRACE),
        };
        match launched {
            Some(Ok(mut launched)) => match launched.running.take() {
                Some(running) => {
                    let launch_time = began.elapsed().min(USUAL_LAUNCH);
                    self.serve(&launched, running, launch_time, inbox, stop).await
                }
                None => Box::pin(self.serve_by_exec(&launched, inbox, stop)).await,
            },
            Some(Err(cause)) => {
                let message = format!("cannot start an instance: {cause}");
                self.report(Report::StartFailed(Failure::new(FailureKind::Crashed, message)));
            }
            None => {
                // A launch cannot be cut short cleanly, so it goes on, and is undone when it ends.
                given_up.cancel();
                let mut failure = while_loading(function, start_timed_out(function));
                failure.message.extend(outage.get().map(|outage| format!(": {outage}")));
                self.report(Report::StartFailed(failure));
                let mut undo = pin!(async {
                    if let Ok(Launched { running: Some((_, sandbox, _)), .. }) = launch.await {
                        sandbox.remove().await;
                    }
                    _ = tokio::fs::remove_dir_all(&dir).await;
                });
                let is_undone = timeout(grace, &mut undo).await.is_ok();
                self.booking.release();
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
}
