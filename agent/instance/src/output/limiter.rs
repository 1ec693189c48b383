//! Keeps an instance from filling the disk under the agent's log.

use std::time::Instant;

/// How much an instance may print at once. The allowance refills at `BYTES_A_SECOND`.
const BURST_BYTES: usize = 32 << 20;
const BYTES_A_SECOND: usize = 1 << 20;
/// About what the log adds to each line. Without it, empty lines would be nearly free.
const LINE_BYTES: usize = 128;

const NOTICE: &str = "(it prints too much, so lines are dropped)\n";

#[derive(Default)]
pub(crate) struct LogLimiter {
    spent_bytes: usize,
    counted_at: Option<Instant>,
    is_dropping: bool,
}

impl LogLimiter {
    /// True if the latest `admit` dropped lines.
    pub fn is_dropping(&self) -> bool {
        self.is_dropping
    }

    /// Returns the lines that may pass.
    pub fn admit(&mut self, mut text: String, now: Instant) -> String {
        let waited = now - self.counted_at.replace(now).unwrap_or(now);
        let earned = (waited.as_secs_f64() * BYTES_A_SECOND as f64) as usize;
        self.spent_bytes = self.spent_bytes.saturating_sub(earned);
        // Dropping goes on until a second's worth is saved up, so that the notices stay few.
        self.is_dropping &= self.spent_bytes > BURST_BYTES - BYTES_A_SECOND;
        if self.is_dropping {
            return String::new();
        }
        let mut length = 0;
        for line in text.split_inclusive('\n') {
            self.is_dropping = self.spent_bytes + line.len() + LINE_BYTES > BURST_BYTES;
            if self.is_dropping {
                text.replace_range(length.., NOTICE);
                break;
            }
            self.spent_bytes += line.len() + LINE_BYTES;
            length += line.len();
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn printing_goes_on_a_second_after_a_flood() {
        let (began, line) = (Instant::now(), format!("{}\n", "x".repeat(1023 - LINE_BYTES)));
        let mut limiter = LogLimiter::default();
        assert_eq!(limiter.admit(line.repeat(40 << 10), began), line.repeat(32 << 10) + NOTICE);
        assert_eq!(limiter.admit("soon\n".into(), began + Duration::from_millis(500)), "");
        assert!(limiter.is_dropping());
        assert_eq!(limiter.admit("later".into(), began + Duration::from_secs(1)), "later");
        assert!(!limiter.is_dropping());
    }
}
