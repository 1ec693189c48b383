//! Ends the process when any thread or task panics.
//!
//! Tokio would drop the one task and go on, and its slots, locks and waiters would be lost with it.
//! After an exit, peers and the next start recover the runs as they do after any crash.

use std::backtrace::{Backtrace, BacktraceStatus};

use crate::logging;

/// The status with which Rust ends after a panic of the main thread.
const STATUS: i32 = 101;

pub fn end_process_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let thread = std::thread::current();
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        let backtrace = Some(Backtrace::capture())
            .filter(|backtrace| backtrace.status() == BacktraceStatus::Captured)
            .map_or_else(String::new, |backtrace| format!("\n{backtrace}"));
        logging::last_words(format_args!(
            "levada stops because of a bug of its own: thread `{}` panicked at {place}: {}{backtrace}",
            thread.name().unwrap_or("unnamed"),
            panic.payload_as_str().unwrap_or("no message"),
        ));
        std::process::exit(STATUS);
    }));
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    const IS_CHILD: &str = "LEVADA_TEST_PANICS";

    /// Runs itself again as a child process, in which a task that nobody waits for panics.
    #[test]
    fn a_panic_in_a_task_ends_the_process_and_is_logged() {
        if std::env::var_os(IS_CHILD).is_some() {
            logging::start(logging::Format::Json, logging::Level::Info);
            end_process_on_panic();
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.spawn(async { panic!("slot {} is missing", 7) });
            return runtime.block_on(tokio::task::yield_now());
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        let child = child.args(["a_panic_in_a_task", "--nocapture"]).env(IS_CHILD, "1");
        let output = child.output().unwrap();
        assert_eq!(output.status.code(), Some(STATUS));
        let line: serde_json::Value = serde_json::from_slice(&output.stderr).unwrap();
        let message = line["message"].as_str().unwrap();
        assert!(message.contains("panics.rs") && message.contains("slot 7 is missing"), "{line}");
    }
}
