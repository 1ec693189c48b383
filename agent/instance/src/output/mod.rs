//! What an instance prints: kept with the call that it is serving, and passed to the agent's log.

mod echo;
mod limiter;
mod lines;
mod printer;

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use echo::Printed;
use levada_engine::{Call, CallId};
use levada_proto::Durability;
use levada_steplog::{Line, Source};
use levada_system::blocking;
use limiter::LogLimiter;
use lines::{Lines, MAX_LINE_BYTES};
use parking_lot::Mutex;
use printer::Author;
pub use printer::LogSink;
pub(crate) use printer::Printer;
use rustc_hash::FxHashMap;
use tokio::net::unix::pipe;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use crate::mask::Mask;

const TAIL_BYTES: usize = 4 << 10;
/// This many reads empty the largest pipe that an instance can ask for.
const READS_AFTER_A_CALL: usize = 32;
/// The most output that waits to be echoed. Past this, the log misses what is read at a call's end.
const MAX_UNECHOED_BYTES: usize = 4 << 20;

pub(crate) struct Output {
    stream: Arc<Stream>,
    forwarder: JoinHandle<()>,
}

struct Stream {
    pipe: pipe::Receiver,
    printer: Printer,
    state: Mutex<State>,
    has_work: Notify,
    is_held: AtomicBool,
    /// True if the pipe is readable, but must not be read until the hold ends.
    is_waiting: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The latest call, even if it has ended: one of its threads may go on printing.
    author: Option<Author>,
    /// The calls that a shared instance is running.
    sharing: FxHashMap<CallId, Author>,
    lines: Lines,
    tail: String,
    limiter: LogLimiter,
    unechoed: Vec<Printed>,
    unechoed_bytes: usize,
}

impl Output {
    pub fn forward(pipe: pipe::Receiver, printer: Printer) -> Self {
        let (state, has_work, is_held, is_waiting) = Default::default();
        let stream = Arc::new(Stream { pipe, printer, state, has_work, is_held, is_waiting });
        Self { forwarder: tokio::spawn(stream.clone().forward()), stream }
    }

    /// Opens a writing end of the pipe. What is written there arrives before the instance's answer,
    /// unlike what passes through containerd.
    pub fn inlet(&self) -> io::Result<OwnedFd> {
        let path = format!("/proc/self/fd/{}", self.stream.pipe.as_raw_fd());
        let inlet = File::options().write(true).open(path)?;
        // This lets a container's user open /dev/stdout.
        inlet.set_permissions(Permissions::from_mode(0o622))?;
        Ok(inlet.into())
    }

    pub fn begin_call(&self, call: &Call) {
        self.stream.state.lock().author = Some(Author::of(call));
    }

    /// Notes a call of a shared instance. What comes through the pipe names no call, so it is kept
    /// only while all that are running are of one run.
    pub fn begin_shared_call(&self, call: &Call) {
        if self.stream.state.lock().author.as_ref().is_some_and(|it| it.run != call.run) {
            self.catch_up();
        }
        let state = &mut *self.stream.state.lock();
        let is_alone =
            state.sharing.is_empty() || state.author.as_ref().is_some_and(|it| it.run == call.run);
        state.sharing.insert(call.id, Author::of(call));
        state.author = is_alone.then(|| Author::of(call));
    }

    pub fn end_shared_call(&self, call: CallId) {
        if self.stream.state.lock().sharing.len() <= 2 {
            self.catch_up();
        }
        let state = &mut *self.stream.state.lock();
        state.sharing.remove(&call);
        if state.sharing.len() <= 1 {
            state.author = state.sharing.values().next().cloned();
        }
    }

    /// Returns the writer for what a call prints on its lane.
    pub fn for_call(&self, call: &Call) -> CallOutput {
        CallOutput {
            stream: self.stream.clone(),
            author: Author::of(call),
            lines: Lines::default(),
        }
    }

    pub fn mask(&self) -> &Mask {
        &self.stream.printer.mask
    }

    /// Pauses or resumes reading. During a hold, what is printed stays in the pipe.
    pub fn hold(&self, is_held: bool) {
        self.stream.is_held.store(is_held, Relaxed);
        if !is_held && self.stream.is_waiting.load(Relaxed) {
            self.stream.has_work.notify_one();
        }
    }

    /// Records the call's output. The pipe is read only if this call may have printed, as it may
    /// otherwise hold a later call's lines.
    pub fn end_call(&self, may_have_printed: bool) {
        if may_have_printed {
            return self.catch_up();
        }
        let state = &mut *self.stream.state.lock();
        self.stream.take(state, state.lines.pending.len());
    }

    /// Takes all that has been printed so far, so that it is on record before the call's end is.
    pub fn catch_up(&self) {
        let (stream, state) = (&self.stream, &mut *self.stream.state.lock());
        for _ in 0..READS_AFTER_A_CALL {
            let Ok(1..) = stream.read(state) else { break };
        }
        stream.take(state, state.lines.pending.len());
    }

    /// Waits a moment for the rest of the output. A process that has left its group may hold the
    /// pipe open.
    pub async fn finish(&mut self) {
        if !self.forwarder.is_finished() {
            _ = tokio::time::timeout(Duration::from_secs(2), &mut self.forwarder).await;
        }
    }

    /// Returns the end of what the instance has printed.
    pub fn tail(&self) -> Option<String> {
        Some(self.stream.state.lock().tail.clone()).filter(|tail| !tail.is_empty())
    }
}

/// What one call of a shared instance prints. Dropping it takes the rest.
pub(crate) struct CallOutput {
    stream: Arc<Stream>,
    author: Author,
    lines: Lines,
}

impl CallOutput {
    pub fn write(&mut self, printed: &[u8]) {
        self.lines.pending.extend(printed);
        let ready = self.lines.ready(&self.stream.printer.mask);
        self.take(ready);
    }

    fn take(&mut self, length: usize) {
        if length > 0 {
            let text = self.lines.take(length, &self.stream.printer.mask);
            self.stream.record(&mut self.stream.state.lock(), Some(self.author.clone()), text);
        }
    }
}

impl Drop for CallOutput {
    fn drop(&mut self) {
        self.take(self.lines.pending.len());
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.forwarder.abort();
    }
}

impl Stream {
    async fn forward(self: Arc<Self>) {
        let mut has_ended = false;
        while !has_ended {
            tokio::select! {
                _ = self.pipe.readable(), if !self.is_waiting.load(Relaxed) => {
                    if self.is_held.load(Relaxed) {
                        self.is_waiting.store(true, Relaxed);
                        continue;
                    }
                    has_ended = match self.pipe.try_io(|| self.read(&mut self.state.lock())) {
                        Ok(length) => length == 0,
                        Err(error) => error.kind() != io::ErrorKind::WouldBlock,
                    };
                }
                () = self.has_work.notified() => self.is_waiting.store(false, Relaxed),
            }
            let unechoed = {
                let state = &mut *self.state.lock();
                self.take(state, if has_ended { state.lines.pending.len() } else { 0 });
                state.unechoed_bytes = 0;
                std::mem::take(&mut state.unechoed)
            };
            if unechoed.is_empty() {
                tokio::task::coop::consume_budget().await;
            } else {
                // This is on another thread, so that a slow terminal holds up this instance alone.
                let stream = self.clone();
                blocking(move || echo::echo(&stream.printer, &unechoed)).await;
            }
        }
    }

    /// Reads what is in the pipe, without waiting.
    fn read(&self, state: &mut State) -> io::Result<usize> {
        let pending = &mut state.lines.pending;
        pending.reserve(if pending.is_empty() { 1 << 10 } else { MAX_LINE_BYTES });
        let length = rustix::io::read(&self.pipe, rustix::buffer::spare_capacity(pending))?;
        if pending.len() == pending.capacity() && pending.len() < MAX_LINE_BYTES {
            pending.reserve(MAX_LINE_BYTES);
        }
        let whole = state.lines.ready(&self.printer.mask);
        self.take(state, whole);
        Ok(length)
    }

    /// Takes the first `length` bytes that have come through the pipe.
    fn take(&self, state: &mut State, length: usize) {
        if length > 0 {
            let text = state.lines.take(length, &self.printer.mask);
            // A crash's trace goes to all of a shared instance's calls, so it has no lane's lines.
            state
                .tail
                .push_str(&text[text.ceil_char_boundary(text.len().saturating_sub(TAIL_BYTES))..]);
            state.tail.drain(
                ..state.tail.ceil_char_boundary(state.tail.len().saturating_sub(TAIL_BYTES)),
            );
            self.record(state, state.author.clone(), text);
        }
    }

    /// Passes masked text to the step log and the echo.
    fn record(&self, state: &mut State, author: Option<Author>, text: String) {
        let Printer { sink, workflow, .. } = &self.printer;
        let text = state.limiter.admit(text, Instant::now());
        if let Some(Author { run, place, attempt, redrive }) = &author
            && sink.step_log.keeps_lines()
        {
            let (items, iterations) = workflow.graph.items_and_iterations(place.op, &place.scope);
            let step = workflow.graph.op(place.op).label.as_str().into();
            let source = Source { step, items, iterations, attempt: *attempt };
            let (at, is_durable) =
                (levada_system::wall_clock(), workflow.durability != Durability::None);
            let mut line = Line { source, at, text: "".into(), redrive: *redrive };
            _ = text.lines().all(|text| {
                line.text = text.into();
                sink.step_log.add_line(*run, is_durable, &line)
            });
            if state.limiter.is_dropping() {
                sink.step_log.note_rate_limit(*run, is_durable);
            }
        }
        if !text.is_empty() && state.unechoed_bytes < MAX_UNECHOED_BYTES {
            state.unechoed_bytes += text.len() + size_of::<Printed>();
            state.unechoed.push(Printed { author, text });
            self.has_work.notify_one();
        }
    }
}
