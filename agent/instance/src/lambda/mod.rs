//! `protocol: lambda`: each instance has an AWS Lambda Runtime API of its own, on a loopback port.

mod answer;
mod caller;
mod server;

use std::io;
use std::sync::Arc;

use answer::Payload;
use axum::body::Bytes;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use levada_engine::{Call, Outcome};
use levada_proto::value::ValueError;
use levada_proto::{Failure, FailureKind, Value};
use levada_runtime::Launch;
use levada_system::blocking_if_large;
use server::Request;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use crate::call_context::CallContext;
use crate::instance::Instance;
use crate::version::LoadedVersion;

/// The largest size of a call's arguments. Bytes grow by a third in Base64, and pass through the
/// agent's memory.
const MAX_EVENT_BYTES: u64 = 256 << 20;

pub(crate) struct Lambda {
    version: Arc<LoadedVersion>,
    listener: Option<(TcpListener, mpsc::Sender<Request>)>,
    /// True if the port is on the host's loopback, where other programs can reach it.
    is_exposed: bool,
    server: JoinSet<()>,
    requests: mpsc::Receiver<Request>,
    /// The reply to the runtime's pending request for its next call.
    waiting: Option<oneshot::Sender<Response>>,
    /// Whether the function may have begun the latest call.
    pub delivered: bool,
}

impl Lambda {
    /// Opens the instance's port, and adds the variables that Lambda's runtimes expect.
    pub async fn listen(instance: &Instance, launch: &mut Launch) -> io::Result<Self> {
        let (listener, function) =
            (instance.context.runtime.listen(launch).await?, instance.function());
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        let [folder, _] =
            instance.context.runtime.paths_inside(launch).map_err(io::Error::other)?;
        let defaults = [
            ("AWS_LAMBDA_FUNCTION_NAME", function.name.clone()),
            ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST".into()),
            ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", (function.memory_bytes >> 20).to_string()),
            ("AWS_LAMBDA_INITIALIZATION_TYPE", "on-demand".into()),
            ("AWS_LAMBDA_LOG_GROUP_NAME", format!("/levada/{}", instance.version.workflow.name)),
            ("AWS_LAMBDA_LOG_STREAM_NAME", instance.context.node_name.clone()),
            ("LAMBDA_TASK_ROOT", folder.to_string_lossy().into()),
        ];
        launch.default_env.extend(defaults.map(|(name, value)| (name.into(), value)));
        launch.env.push(("AWS_LAMBDA_RUNTIME_API".into(), listener.local_addr()?.to_string()));
        let (sender, requests) = mpsc::channel(1);
        let (version, listener) = (instance.version.clone(), Some((listener, sender)));
        Ok(Self {
            version,
            listener,
            is_exposed: launch.namespace.is_none(),
            server: JoinSet::new(),
            requests,
            waiting: None,
            delivered: false,
        })
    }

    pub async fn open(&mut self, pid: Option<u32>) -> io::Result<Result<(), Box<Failure>>> {
        let ((listener, requests), pid) =
            self.listener.take().zip(pid).ok_or(io::ErrorKind::NotConnected)?;
        self.server.spawn(server::serve(listener, self.is_exposed.then_some(pid), requests));
        loop {
            match self.hear().await? {
                Request::Next(reply) => self.waiting = Some(reply),
                Request::InitFailed(failure) => return Ok(Err(failure)),
                Request::Answer(..) => continue,
            }
            return Ok(Ok(()));
        }
    }

    pub async fn call(&mut self, call: &Call) -> io::Result<Outcome> {
        let event = match event(call.arguments.clone()).await {
            Ok(event) => event,
            Err(failure) => return Ok(Err(failure)),
        };
        let version = self.version.clone();
        let context = CallContext::new(&version.workflow, call);
        let (id, function) =
            (context.call_id().to_string(), &version.workflow.functions[call.function].name);
        let headers = [
            ("content-type", "application/json".to_owned()),
            ("lambda-runtime-aws-request-id", id.clone()),
            ("lambda-runtime-deadline-ms", context.deadline.as_millis().to_string()),
            (
                "lambda-runtime-invoked-function-arn",
                format!("arn:aws:lambda:local:000000000000:function:{function}"),
            ),
        ];
        let answer = loop {
            // As on Lambda, a runtime that asks again before it has answered gets the same call.
            if let Some(reply) = self.waiting.take() {
                self.delivered |=
                    reply.send((headers.clone(), event.clone()).into_response()).is_ok();
            }
            match self.hear().await? {
                Request::Next(reply) => self.waiting = Some(reply),
                Request::Answer(answered, answer) if answered == id && self.delivered => {
                    break answer;
                }
                Request::Answer(..) | Request::InitFailed(_) => {}
            }
        };
        self.delivered = false;
        Ok(match answer {
            Ok(payload) => result(payload, &version).await,
            Err(failure) => Err(failure),
        })
    }

    async fn hear(&mut self) -> io::Result<Request> {
        self.requests.recv().await.ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

/// Writes the arguments as JSON with bytes in Base64, as Lambda's own events have them.
async fn event(arguments: Value) -> Result<Bytes, Box<Failure>> {
    let weight = arguments.weight();
    if weight.total_bytes() > MAX_EVENT_BYTES {
        let message =
            format!("the arguments of a `lambda` function may hold {} MiB", MAX_EVENT_BYTES >> 20);
        return Err(Failure::new(FailureKind::OutOfMemory, message));
    }
    let write = move || {
        let mut unreadable = None;
        let plain = arguments.replacing(&mut |value| {
            let Value::Bytes(blob) = value else { return None };
            let bytes = blob.contents().map_err(|error| unreadable = Some(error)).ok()?;
            Some(BASE64_STANDARD.encode(bytes).as_str().into())
        })?;
        unreadable.map_or_else(|| Ok(plain.to_json()?.text.into()), Err)
    };
    let failed = |error: ValueError| {
        Failure::new(FailureKind::Crashed, format!("cannot read its arguments: {error}"))
    };
    blocking_if_large(if weight.stored { u64::MAX } else { weight.total_bytes() }, write)
        .await
        .map_err(failed)
}

/// Reads a response. One that is not JSON is bytes, unless it claims to be JSON.
async fn result(Payload { body, claims_json }: Payload, version: &LoadedVersion) -> Outcome {
    let (text, out_of_memory) = (body.clone(), |why| Failure::new(FailureKind::OutOfMemory, why));
    match blocking_if_large(text.len() as u64, move || Value::from_json(&text)).await {
        Ok(value) => version.buffers.adopt_value(value).await.map_err(out_of_memory),
        Err(_) if body.is_empty() => Ok(Value::Null),
        Err(ValueError::Syntax(why)) if claims_json => Err(Failure::new(
            FailureKind::Exception,
            format!("its response has a JSON `Content-Type`, but is not valid JSON: {why}"),
        )),
        Err(ValueError::Syntax(_)) => {
            version.buffers.adopt(body).await.map(Value::Bytes).map_err(out_of_memory)
        }
        Err(error) => Err(Failure::new(FailureKind::Exception, error.to_string())),
    }
}
