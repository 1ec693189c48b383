//! One instance from its start to its removal, as a task.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use levada_engine::{Call, Outcome};
use levada_proto::{Failure, FailureKind};
use levada_runtime::{Error as RuntimeError, Exit, Launch, Runtime, Sandbox};
use levada_workflow::Function;
use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::InstanceId;
use super::conversation::Conversation;
use super::output::Output;
use super::wire::{ClosedAside, Socket};
use crate::catalog::Version;
use crate::memory::{Gauge, Warden};

/// A runtime that takes longer than this was pulling an image, which the next start will not do.
const USUAL_LAUNCH: Duration = Duration::from_millis(500);
/// How long after its socket closed an instance may take to exit, and the reverse.
const LAST_WORDS: Duration = Duration::from_secs(4);
/// Between starts that find containerd away.
const RELAUNCH_PAUSE: Duration = Duration::from_millis(250);

/// What every instance on this node is started with.
pub(crate) struct Site {
    pub runtime: Runtime,
    pub warden: Arc<Warden>,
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
    Answered(Outcome),
    /// With no failure if it had not been given its call.
    Lost(Option<Box<Failure>>),
    /// Its call was refused memory that had been reclaimed, and must run again.
    Squeezed,
    /// Always the last report.
    Gone,
}

pub(super) struct Life {
    pub id: InstanceId,
    pub site: Arc<Site>,
    pub version: Arc<Version>,
    pub function: usize,
}

type Listener = ClosedAside<UnixListener>;

/// Why an instance's conversation ended.
enum Ending {
    Stopped,
    Squeezed,
    NotLoaded(Box<Failure>),
    Broke(io::Error),
}

impl Life {
    /// `stop` is dropped to end the instance at once.
    pub async fn run(self, calls: mpsc::Receiver<Arc<Call>>, mut stop: oneshot::Receiver<()>) {
        let dir = self.site.instances_dir.join(self.id.0.to_string());
        let began = Instant::now();
        let (outage, given_up) = (OnceLock::new(), CancellationToken::new());
        let mut launch = pin!(self.launch_patiently(&dir, &outage, &given_up));
        let launched = tokio::select! {
            launched = timeout(self.function().start_timeout, &mut launch) => launched.ok(),
            _ = &mut stop => None,
        };
        match launched {
            Some(Ok((listener, sandbox, output))) => {
                let launch_time = began.elapsed().min(USUAL_LAUNCH);
                self.serve(listener, sandbox, output, launch_time, calls, stop).await;
            }
            Some(Err(cause)) => {
                let message = format!("cannot start an instance: {cause}");
                self.report(Report::StartFailed(Failure::new(FailureKind::Crashed, message)));
            }
            None => {
                // A launch cannot be cut short cleanly, so it goes on with nobody waiting for it.
                given_up.cancel();
                let mut failure = self.while_loading(self.too_slow());
                failure.message.extend(outage.get().map(|outage| format!(": {outage}")));
                self.report(Report::StartFailed(failure));
                self.report(Report::Gone);
                if let Ok((_, sandbox, _)) = launch.await {
                    sandbox.remove().await;
                }
                _ = tokio::fs::remove_dir_all(&dir).await;
                return;
            }
        }
        _ = tokio::fs::remove_dir_all(&dir).await;
        self.report(Report::Gone);
    }

    /// Tries again while containerd is away, which is no fault of the calls that wait.
    async fn launch_patiently(
        &self,
        dir: &Path,
        outage: &OnceLock<String>,
        given_up: &CancellationToken,
    ) -> io::Result<(Listener, Sandbox, Output)> {
        loop {
            let launched = self.launch(dir).await;
            let cause = launched.as_ref().err().and_then(|error| error.get_ref()?.downcast_ref());
            let Some(away @ RuntimeError::Away { .. }) = cause else { return launched };
            if outage.set(away.to_string()).is_ok() {
                tracing::warn!("an instance of `{}` must wait: {away}", self.function().name);
            }
            // With its socket, which a container that did start must not find again.
            _ = tokio::fs::remove_dir_all(dir).await;
            if given_up.run_until_cancelled(sleep(RELAUNCH_PAUSE)).await.is_none() {
                return launched;
            }
        }
    }

    async fn launch(&self, dir: &Path) -> io::Result<(Listener, Sandbox, Output)> {
        std::fs::create_dir_all(dir)?;
        // Through a descriptor, as a socket's path must be short.
        let opened = File::open(dir)?;
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/socket", opened.as_raw_fd()))?;
        let function = self.function();
        let launch = Launch {
            name: format!("{}-{}", self.version.workflow.name, function.name).to_lowercase(),
            folder: self.version.folder.clone(),
            sdk_dir: self.site.sdk_dir.clone(),
            instance_dir: dir.to_owned(),
            image: function.image.clone(),
            env: function.env.clone(),
            memory_bytes: function.memory_bytes,
            cpu: function.cpu,
        };
        let (started, _) =
            tokio::join!(self.site.runtime.start(&launch), self.site.warden.probes());
        let (sandbox, pipe) = started.map_err(io::Error::other)?;
        Ok((ClosedAside::new(listener), sandbox, Output::forward(pipe, &function.name)))
    }

    async fn serve(
        &self,
        listener: Listener,
        mut sandbox: Sandbox,
        mut output: Output,
        launch_time: Duration,
        calls: mpsc::Receiver<Arc<Call>>,
        stop: oneshot::Receiver<()>,
    ) {
        let Version { workflow, buffers, .. } = &*self.version;
        let mut conversation = Conversation::new(self.id, workflow.clone(), buffers.clone());
        let gauge = self.site.warden.measure(&self.version, self.function, &sandbox);
        // The SDK builds a result in its own memory, so a larger one is meant to fill the agent's.
        let max_return_bytes =
            sandbox.memory().map_or(usize::MAX, |_| self.function().memory_bytes as usize);
        let mut progress = Progress { gauge, max_return_bytes, loaded: false, lifeline: None };
        let exited = async {
            sandbox.exited().await;
            // What it sent before it exited is still to be read.
            sleep(Duration::from_millis(100)).await;
        };
        let ending = tokio::select! {
            biased;
            ending = self.converse(listener, &mut conversation, &mut progress, launch_time, calls) => {
                ending.unwrap_or_else(Ending::Broke)
            }
            _ = stop => Ending::Stopped,
            () = exited => Ending::Broke(io::ErrorKind::UnexpectedEof.into()),
        };
        match ending {
            Ending::Stopped => {}
            Ending::Squeezed => self.report(Report::Squeezed),
            Ending::NotLoaded(failure) => self.report(Report::StartFailed(failure)),
            Ending::Broke(_) if progress.loaded && !conversation.delivered => {
                self.report(Report::Lost(None));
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
        listener: Listener,
        conversation: &mut Conversation,
        progress: &mut Progress,
        launch_time: Duration,
        mut calls: mpsc::Receiver<Arc<Call>>,
    ) -> io::Result<Ending> {
        let (function, began) = (self.function(), Instant::now());
        let load = async {
            let mut socket = Socket::new(listener.accept().await?.0, progress.max_return_bytes);
            let (theirs, ours) = io::pipe()?;
            progress.lifeline = Some(ours);
            let node = &self.site.node_name;
            let loaded = Conversation::open(&mut socket, &function.handler, node, theirs.into());
            io::Result::Ok(loaded.await?.map(|()| socket))
        };
        let too_slow = |_| Ok(Err(self.too_slow()));
        let mut socket =
            match timeout(function.start_timeout, load).await.unwrap_or_else(too_slow)? {
                Ok(socket) => socket,
                Err(failure) => return Ok(Ending::NotLoaded(self.while_loading(failure))),
            };
        drop(listener);
        progress.loaded = true;
        // What loading took at its height says nothing of a call.
        progress.gauge.take_peak();
        self.report(Report::Started { took: launch_time + began.elapsed() });
        loop {
            let call = tokio::select! {
                biased;
                () = socket.disturbed() => return Err(io::ErrorKind::UnexpectedEof.into()),
                call = calls.recv() => call,
            };
            let Some(call) = call else { return Ok(Ending::Stopped) };
            progress.gauge.begin_call();
            let outcome = conversation.call(&mut socket, &call).await?;
            if progress.gauge.was_squeezed() {
                // It may have swallowed the error, so neither its answer nor its state is trusted.
                return Ok(Ending::Squeezed);
            }
            progress.gauge.end_call();
            // First, so that its arguments' buffers are free for the next call.
            drop(call);
            self.report(Report::Answered(outcome));
        }
    }

    fn too_slow(&self) -> Box<Failure> {
        let limit = self.function().start_timeout;
        Failure::new(
            FailureKind::Timeout,
            format!("it took longer than its `start_timeout` of {limit:?}"),
        )
    }

    fn while_loading(&self, mut failure: Box<Failure>) -> Box<Failure> {
        failure.message = format!("cannot load `{}`: {}", self.function().handler, failure.message);
        failure
    }

    fn function(&self) -> &Function {
        &self.version.workflow.functions[self.function]
    }

    fn report(&self, report: Report) {
        (self.site.report)(self.id, report);
    }
}

/// What must outlast a conversation that is cut short.
struct Progress {
    gauge: Arc<Gauge>,
    max_return_bytes: usize,
    loaded: bool,
    /// The instance kills itself when this closes, which would hide how it really ended.
    lifeline: Option<io::PipeWriter>,
}

async fn explain(
    error: io::Error,
    sandbox: &mut Sandbox,
    output: &mut Output,
    function: &Function,
    peak_bytes: Option<u64>,
) -> Box<Failure> {
    let crashed = |what: String| Failure::new(FailureKind::Crashed, format!("the instance {what}"));
    if error.kind() == io::ErrorKind::InvalidData {
        return crashed(format!("broke the protocol: {error}"));
    }
    let mut failure = match timeout(LAST_WORDS, sandbox.exited()).await {
        Ok(Exit::OutOfMemory) => {
            let limit = function.memory_bytes >> 20;
            let reached = peak_bytes.map(|peak| format!("; it had reached {} MiB", peak >> 20));
            let message = format!(
                "the instance needed more than its `memory` of {limit} MiB{}",
                reached.unwrap_or_default()
            );
            Failure::new(FailureKind::OutOfMemory, message)
        }
        Ok(exit) => crashed(exit.to_string()),
        Err(_) => return crashed(format!("can no longer be reached: {error}")),
    };
    output.finish().await;
    failure.trace = output.tail();
    failure
}
