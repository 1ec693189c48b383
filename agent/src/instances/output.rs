//! What an instance prints: passed to the agent's stderr, line by line under its function's name.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

use crate::secrets::Mask;

/// Longer lines are broken here.
const MAX_LINE_BYTES: usize = 64 << 10;
const TAIL_BYTES: usize = 4 << 10;
/// What an instance may print at once, and how quickly that comes back.
const BURST_BYTES: usize = 32 << 20;
const BYTES_A_SECOND: usize = 1 << 20;

pub(super) struct Output {
    forwarder: JoinHandle<()>,
    tail: Arc<Mutex<Vec<u8>>>,
}

impl Output {
    pub fn forward(pipe: pipe::Receiver, function: &str, mask: Mask) -> Self {
        let tail = Arc::default();
        Self {
            forwarder: tokio::spawn(forward(
                pipe,
                format!("[{function}] "),
                mask,
                Arc::clone(&tail),
            )),
            tail,
        }
    }

    /// Waits a moment for the rest, which a process that has left its group may withhold.
    pub async fn finish(&mut self) {
        if !self.forwarder.is_finished() {
            _ = tokio::time::timeout(Duration::from_secs(2), &mut self.forwarder).await;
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

async fn forward(mut pipe: pipe::Receiver, prefix: String, mask: Mask, tail: Arc<Mutex<Vec<u8>>>) {
    let (mut pending, mut ration) = (Vec::new(), Ration::new(Instant::now()));
    loop {
        let known = pending.len();
        pending.reserve(if known == 0 { 1 << 10 } else { MAX_LINE_BYTES });
        let ended = !matches!(pipe.read_buf(&mut pending).await, Ok(1..));
        let whole = match pending.iter().rposition(|byte| *byte == b'\n') {
            _ if ended => pending.len(),
            Some(last) => last + 1,
            None if pending.len() >= MAX_LINE_BYTES => pending.len(),
            None => continue,
        };
        let lines = mask.bytes(pending.drain(..whole).collect::<Vec<_>>().into());
        {
            let mut tail = tail.lock();
            tail.extend_from_slice(&lines[lines.len().saturating_sub(TAIL_BYTES)..]);
            let excess = tail.len().saturating_sub(TAIL_BYTES);
            tail.drain(..excess);
        }
        let text = ration.admit(&prefix, &lines, Instant::now());
        if !text.is_empty() {
            // On another thread, so that a slow terminal holds up this instance alone.
            let print = move || std::io::Write::write_all(&mut std::io::stderr(), &text);
            _ = tokio::task::spawn_blocking(print).await;
        }
        if ended {
            return;
        }
    }
}

/// Keeps an instance from filling the disk under the agent's log.
struct Ration {
    left_bytes: usize,
    counted_at: Instant,
    is_dropping: bool,
}

impl Ration {
    fn new(now: Instant) -> Self {
        Self { left_bytes: BURST_BYTES, counted_at: now, is_dropping: false }
    }

    /// The text to print for these lines. Prefixes count, or empty lines would be nearly free.
    fn admit(&mut self, prefix: &str, lines: &[u8], now: Instant) -> Vec<u8> {
        let waited = now - std::mem::replace(&mut self.counted_at, now);
        let earned = (waited.as_secs_f64() * BYTES_A_SECOND as f64) as usize;
        self.left_bytes = self.left_bytes.saturating_add(earned).min(BURST_BYTES);
        // Not before a second's worth is saved up, so that the notices stay few.
        self.is_dropping &= self.left_bytes < BYTES_A_SECOND;
        let mut text = Vec::new();
        for line in lines.split_inclusive(|byte| *byte == b'\n') {
            let pieces = [prefix.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"];
            let length = pieces.iter().map(|piece| piece.len()).sum();
            if self.is_dropping {
                break;
            } else if let Some(left) = self.left_bytes.checked_sub(length) {
                self.left_bytes = left;
                pieces.iter().for_each(|piece| text.extend_from_slice(piece));
            } else {
                self.is_dropping = true;
                text.extend(
                    format!("{prefix}(it prints too much, so lines are dropped)\n").bytes(),
                );
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printing_goes_on_a_second_after_a_flood() {
        let (began, flood) = (Instant::now(), format!("{}\n", "x".repeat(1019)).repeat(40 << 10));
        let mut ration = Ration::new(began);
        let text = ration.admit("[f] ", flood.as_bytes(), began);
        assert_eq!(&text[BURST_BYTES..], b"[f] (it prints too much, so lines are dropped)\n");
        assert_eq!(ration.admit("[f] ", b"soon\n", began + Duration::from_millis(500)), b"");
        assert_eq!(ration.admit("[f] ", b"later", began + Duration::from_secs(1)), b"[f] later\n");
    }
}
