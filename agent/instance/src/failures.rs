//! Says why an instance could not start, or has died.

use std::io;
use std::time::Duration;

use levada_proto::{Failure, FailureKind};
use levada_runtime::{Exit, Sandbox};
use levada_workflow::Function;
use tokio::time::timeout;

use crate::output::Output;

/// How long after its socket closed an instance may take to exit.
const EXIT_WAIT: Duration = Duration::from_secs(4);

pub(crate) fn exception(message: impl ToString) -> Box<Failure> {
    Failure::new(FailureKind::Exception, message.to_string())
}

pub(crate) fn start_timed_out(function: &Function) -> Box<Failure> {
    let limit = function.start_timeout;
    Failure::new(
        FailureKind::Timeout,
        format!("it took longer than its `start_timeout` of {limit:?}"),
    )
}

pub(crate) fn while_loading(function: &Function, mut failure: Box<Failure>) -> Box<Failure> {
    failure.message = format!("cannot load `{}`: {}", function.program(), failure.message);
    failure
}

/// Finds out why the connection to an instance broke.
pub(crate) async fn explain(
    error: io::Error,
    sandbox: &mut Sandbox,
    output: &mut Output,
    function: &Function,
    peak_bytes: Option<u64>,
) -> Box<Failure> {
    if error.kind() == io::ErrorKind::InvalidData {
        return crashed(format!("broke the protocol: {error}"));
    }
    let Ok(exit) = timeout(EXIT_WAIT, sandbox.exited()).await else {
        return crashed(format!("can no longer be reached: {error}"));
    };
    output.finish().await;
    let exit = exit_of(exit, sandbox);
    Box::new(Failure { trace: output.tail(), ..*died(exit, function, peak_bytes) })
}

/// Counts any end as a lack of memory if the kernel has killed one of the instance's processes.
pub(crate) fn exit_of(exit: Exit, sandbox: &Sandbox) -> Exit {
    if sandbox.memory().is_some_and(|memory| memory.has_killed()) {
        Exit::OutOfMemory
    } else {
        exit
    }
}

pub(crate) fn died(exit: Exit, function: &Function, peak_bytes: Option<u64>) -> Box<Failure> {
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
