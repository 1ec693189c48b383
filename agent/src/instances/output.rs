//! What an instance prints: passed to the agent's stderr, line by line under its function's name.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

/// Longer lines are broken here.
const MAX_LINE_BYTES: usize = 64 << 10;
const TAIL_BYTES: usize = 4 << 10;

pub(super) struct Output {
    forwarder: JoinHandle<()>,
    tail: Arc<Mutex<Vec<u8>>>,
}

impl Output {
    pub fn forward(pipe: pipe::Receiver, function: &str) -> Self {
        let tail = Arc::default();
        Self {
            forwarder: tokio::spawn(forward(pipe, format!("[{function}] "), Arc::clone(&tail))),
            tail,
        }
    }

    /// Waits a moment for the rest, which a process that has left its group may withhold.
    pub async fn finish(&mut self) {
        if !self.forwarder.is_finished() {
            _ = tokio::time::timeout(std::time::Duration::from_secs(2), &mut self.forwarder).await;
        }
    }

    /// The last that it printed.
    pub fn tail(&self) -> Option<String> {
        let tail = self.tail.lock();
        (!tail.is_empty()).then(|| String::from_utf8_lossy(&tail).into_owned())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.forwarder.abort();
    }
}

async fn forward(mut pipe: pipe::Receiver, prefix: String, tail: Arc<Mutex<Vec<u8>>>) {
    let mut pending = Vec::new();
    loop {
        let known = pending.len();
        pending.reserve(if known == 0 { 1 << 10 } else { MAX_LINE_BYTES });
        let ended = !matches!(pipe.read_buf(&mut pending).await, Ok(1..));
        {
            let mut tail = tail.lock();
            tail.extend_from_slice(&pending[known.max(pending.len().saturating_sub(TAIL_BYTES))..]);
            let excess = tail.len().saturating_sub(TAIL_BYTES);
            tail.drain(..excess);
        }
        let whole = match pending.iter().rposition(|byte| *byte == b'\n') {
            _ if ended => pending.len(),
            Some(last) => last + 1,
            None if pending.len() >= MAX_LINE_BYTES => pending.len(),
            None => continue,
        };
        let mut text = Vec::new();
        for line in pending[..whole].split_inclusive(|byte| *byte == b'\n') {
            let line = line.strip_suffix(b"\n").unwrap_or(line);
            [prefix.as_bytes(), line, b"\n"].iter().for_each(|piece| text.extend_from_slice(piece));
        }
        pending.drain(..whole);
        // On another thread, so that a slow terminal holds up this instance alone.
        let print = move || std::io::Write::write_all(&mut std::io::stderr(), &text);
        if whole > 0 {
            _ = tokio::task::spawn_blocking(print).await;
        }
        if ended {
            return;
        }
    }
}
