//! `protocol: exec`: a process or container for each call, with JSON on its stdin and stdout.

mod files;
mod headline;

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use files::Files;
use levada_dispatch::Report;
use levada_engine::{Call, Outcome};
use levada_proto::limits::INPUT_JSON_BYTES;
use levada_proto::{Failure, FailureKind, Value};
use levada_runtime::{Exit, Launch, Sandbox};
use levada_system::blocking_if_large;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::call_context::CallContext;
use crate::failures::{died, exception, exit_of};
use crate::instance::{Inbox, Instance};
use crate::launch::Launched;
use crate::output::Output;

/// The start time that an `exec` instance reports. It is only a slot, and starts no process yet.
const START_TIME: Duration = Duration::from_millis(1);
/// How long to wait for the rest of stdout, which a process that has left its group may hold open.
const EXIT_WAIT: Duration = Duration::from_secs(2);
const MAX_STDOUT_BYTES: usize = INPUT_JSON_BYTES;

impl Instance {
    pub async fn serve_by_exec(
        &self,
        launched: &Launched,
        mut calls: Inbox,
        stop: oneshot::Receiver<()>,
    ) {
        self.report(Report::Started { took: START_TIME });
        let stopped = CancellationToken::new();
        let serve = async {
            let mut number = 0u64;
            while let Some(Some(call)) = stopped.run_until_cancelled(calls.next_call()).await {
                if self.is_outdated(launched) {
                    return self.report(Report::Outdated);
                }
                if !self.may_begin(&call) {
                    self.report(Report::Declined(call.id));
                    continue;
                }
                number += 1;
                let instance_dir = launched.launch.instance_dir.join(number.to_string());
                let launch = Launch { instance_dir, ..launched.launch.clone() };
                let report = self.execute(launched, &launch, &call, &stopped).await.unwrap_or_else(
                    |error| {
                        let message = format!("cannot run its command: {error}");
                        Some(Report::Answered {
                            call: call.id,
                            outcome: Err(Failure::new(FailureKind::Crashed, message)),
                            peak_bytes: None,
                            took: None,
                        })
                    },
                );
                drop(call);
                _ = tokio::fs::remove_dir_all(&launch.instance_dir).await;
                report.into_iter().for_each(|report| self.report(report));
            }
        };
        let stop = async {
            _ = stop.await;
            stopped.cancel();
        };
        tokio::join!(serve, stop);
    }

    /// Runs one call. Returns None if the instance was stopped meanwhile.
    async fn execute(
        &self,
        launched: &Launched,
        launch: &Launch,
        call: &Call,
        stopped: &CancellationToken,
    ) -> io::Result<Option<Report>> {
        let files = Files::new(&self.context.runtime, launch)?;
        let start = || async {
            let (stdin, mut launch) =
                (files.write_arguments(&call.arguments).await?, launch.clone());
            launch.env.extend(self.variables(call, &files));
            Ok((stdin, self.start(&launch, &launched.mask).await?))
        };
        let (outage, given_up) = (OnceLock::new(), stopped.child_token());
        let give_up = async {
            tokio::time::sleep(self.function().start_timeout).await;
            given_up.cancel();
            std::future::pending().await
        };
        let (stdin, (mut sandbox, mut output)) = tokio::select! {
            started = self.retry_in_outage(start, &launch.instance_dir, &outage, &given_up) => started?,
            never = give_up => never,
        };
        output.begin_call(call);
        self.report(Report::Begun(call.id));
        let memory = self.measure_memory(&sandbox);
        memory.allow_lowering_later();
        self.overseer.watch(&sandbox);
        self.overseer.begin_call(call);
        let ended = stopped.run_until_cancelled(communicate(&mut sandbox, stdin)).await;
        self.overseer.end_call(call.id);
        let (has_hit_lowered_limit, peak) =
            (memory.has_hit_lowered_limit(false), memory.end_last_call());
        drop(memory);
        sandbox.remove().await;
        output.finish().await;
        let outcome = match ended {
            None => return Ok(None),
            Some(_) if has_hit_lowered_limit => return Ok(Some(Report::HitLoweredLimit)),
            Some(Err(failure)) => Err(failure),
            Some(Ok((Exit::Code(0), stdout))) => {
                let read = stopped.run_until_cancelled(self.read_result(stdout, &files)).await;
                let Some(outcome) = read else { return Ok(None) };
                outcome
            }
            Some(Ok((Exit::Code(status), _))) => Err(exited(status, &output)),
            Some(Ok((exit, _))) => Err(died(exit, self.function(), Some(peak))),
        };
        let outcome = match outcome {
            Ok(value) => Ok(value),
            Err(failure) => Err(launched
                .mask
                .failure(Box::new(Failure { trace: output.tail(), ..*failure }))
                .await),
        };
        Ok(Some(Report::Answered { call: call.id, outcome, peak_bytes: Some(peak), took: None }))
    }

    fn variables(&self, call: &Call, files: &Files) -> [(String, String); 7] {
        let context = CallContext::new(&self.version.workflow, call);
        let variables = [
            ("RUN_ID", call.run.to_string()),
            ("STEP", context.step.into()),
            ("ATTEMPT", call.attempt.to_string()),
            ("NODE", self.context.node_name.clone()),
            ("DEADLINE", context.deadline_seconds().to_string()),
            ("CALL_ID", context.call_id().to_string()),
            ("FILES", files.inside.clone()),
        ];
        variables.map(|(name, value)| (format!("LEVADA_{name}"), value))
    }

    async fn read_result(&self, stdout: Vec<u8>, files: &Files) -> Outcome {
        let length = stdout.len() as u64;
        let parse = move || {
            match stdout.trim_ascii() {
            [] => Ok(Value::Null),
            text => Value::from_json(text).map_err(|error| {
                exception(format!("the command's stdout must be one JSON value, with text in double quotes, and the rest go to stderr: {error}"))
            }),
        }
        };
        let value = blocking_if_large(length, parse).await?;
        let value = files.read_result(value, &self.version.buffers).await?;
        let stored = self.version.buffers.adopt_value(value).await;
        stored.map_err(|why| Failure::new(FailureKind::OutOfMemory, why))
    }
}

async fn communicate(
    sandbox: &mut Sandbox,
    input: String,
) -> Result<(Exit, Vec<u8>), Box<Failure>> {
    let (mut stdin, stdout) = sandbox.take_pipes().expect("its launch asked for them");
    let (mut stdout, mut printed) = (stdout.take(MAX_STDOUT_BYTES as u64 + 1), Vec::new());
    // The command need not read its input, so write errors are ignored.
    let write = async move {
        _ = stdin.write_all(input.as_bytes()).await;
        drop(stdin);
        std::future::pending::<()>().await
    };
    let talk = async {
        let exited = async {
            sandbox.exited().await;
            tokio::time::sleep(EXIT_WAIT).await;
        };
        tokio::select! {
            _ = stdout.read_to_end(&mut printed) => {}
            () = exited => {}
        }
        if printed.len() > MAX_STDOUT_BYTES {
            let mib = MAX_STDOUT_BYTES >> 20;
            return Err(exception(format!(
                "the command printed more than {mib} MiB; return a file in LEVADA_FILES"
            )));
        }
        let exit = sandbox.exited().await;
        Ok((exit_of(exit, sandbox), printed))
    };
    tokio::select! {
        ended = talk => ended,
        () = write => unreachable!("it never returns"),
    }
}

fn exited(status: i32, output: &Output) -> Box<Failure> {
    let tail = output.tail().unwrap_or_default();
    let (class, said) = headline::of(&tail);
    let colon = if said.is_empty() { "" } else { ": " };
    let mut failure = exception(format!("the command exited with status {status}{colon}{said}"));
    failure.types.extend(class.map(String::from));
    failure.data = Value::record([("status", Value::Int(status.into()))]);
    failure
}
