//! Cuts what is printed into lines. A progress bar, which redraws its line after each `\r`, gives a
//! line now and then.

use std::time::{Duration, Instant};

use crate::mask::Mask;

/// The length at which a line is broken.
pub(super) const MAX_LINE_BYTES: usize = 64 << 10;
/// How often a bar is shown at first, and once it has been shown `FIRST_SHOWINGS` times.
const SHOWN_EVERY: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(5)];
const FIRST_SHOWINGS: u32 = 60;

#[derive(Default)]
pub(super) struct Lines {
    /// What has been printed, and not yet taken.
    pub pending: Vec<u8>,
    /// When the bar on the current line was last shown, and how often it has been.
    shown: Option<(Instant, u32)>,
    /// True if the text taken last was a bar, whose line is still to be ended.
    is_open: bool,
}

impl Lines {
    /// Returns how many pending bytes are ready to be taken.
    pub fn ready(&mut self, mask: &Mask) -> usize {
        let Some(last) = memchr::memrchr2(b'\n', b'\r', &self.pending) else {
            return if self.pending.len() >= MAX_LINE_BYTES {
                mask.safe_break(&self.pending)
            } else {
                0
            };
        };
        let whole = memchr::memrchr(b'\n', &self.pending).map_or(0, |at| at + 1);
        if whole > 0 {
            self.shown = None;
        }
        let is_due = |(at, count): (Instant, u32)| {
            at.elapsed() >= SHOWN_EVERY[usize::from(count >= FIRST_SHOWINGS)]
        };
        let has_bar = last >= whole && self.pending[whole..].iter().any(|byte| *byte != b'\r');
        if !has_bar || !(self.shown.is_none_or(is_due) || self.pending.len() >= MAX_LINE_BYTES) {
            return whole;
        }
        self.shown = Some((Instant::now(), self.shown.map_or(1, |(_, count)| count + 1)));
        // The bar's last form may be half written, so it waits if a secret could be cut there.
        let safe = mask.safe_break(&self.pending);
        if safe == self.pending.len() || self.pending.len() - last >= MAX_LINE_BYTES {
            safe
        } else {
            last + 1
        }
    }

    /// Takes that many bytes as masked text, with only the last form of each redrawn line.
    pub fn take(&mut self, length: usize, mask: &Mask) -> String {
        let mut text = mask.text(String::from_utf8_lossy(&self.pending[..length]).into_owned());
        self.pending.drain(..length);
        if std::mem::take(&mut self.is_open) && text.starts_with('\n') {
            text.remove(0);
        }
        if !text.contains('\r') {
            return text;
        }
        self.is_open = !text.ends_with('\n');
        let forms = text.lines().map(|line| line.rsplit('\r').find(|form| !form.trim().is_empty()));
        String::from_iter(forms.flat_map(|form| [form.unwrap_or_default(), "\n"]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_shows_at_once_then_seldom_and_at_its_end() {
        let (mut lines, mask) = (Lines::default(), Mask::default());
        let mut print = |text: &str| {
            lines.pending.extend(text.bytes());
            let ready = lines.ready(&mask);
            if ready == 0 { String::new() } else { lines.take(ready, &mask) }
        };
        let printed = ["a\r\nb", "c\n", "\r1%", "\r2%", "\r3%", "\n", "\rnext", "\n", "\n"];
        assert_eq!(
            printed.map(&mut print),
            ["a\n", "bc\n", "1%\n", "", "", "3%\n", "next\n", "", "\n"]
        );
    }
}
