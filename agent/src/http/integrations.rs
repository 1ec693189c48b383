//! Routes for senders that know nothing of Levada: webhooks, and FaaSFlow's clients.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::rejection::BytesRejection;
use axum::extract::{Query, Request, State};
use axum::http::{HeaderMap, HeaderValue, Uri, header};
use axum::response::Response;
use levada_api::{Caller, Problem, json_response, views};
use levada_proto::{Pattern, Value};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::state::RunStarter;
use super::{coordinator, input, runs, starting};
use crate::admission::NewRun;

pub(super) async fn hook(
    State(starter): State<Arc<RunStarter>>,
    caller: Caller,
    mut request: Request,
) -> Result<Response, Problem> {
    let workflow =
        caller.workflow.as_ref().and_then(Pattern::name).ok_or_else(Problem::forbidden)?;
    let version = starter.admission.precheck(workflow)?;
    if let Some(node) = coordinator::for_queue(&starter.admission, &version, &request) {
        return coordinator::pass_to_queue(&starter.nodes, node, request).await;
    }
    let (headers, query) = (as_value(request.headers()), query_of(request.uri())?);
    let trace = starter.recorder.traces.begin(Some(request.headers()));
    request
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
    let (body, charge) =
        input::read(request, Some(&version.loaded.buffers), &starter.runs.inputs).await?;
    let input = Value::record([("headers", headers), ("query", query), ("body", body)]);
    let run = NewRun { charge: Box::new(charge), ..NewRun::new(input, trace) };
    runs::acknowledge_without_result(starter.admission.admit(workflow, run).await?).await
}

fn as_value(headers: &HeaderMap) -> Value {
    let joined = |name| {
        let values =
            headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
        values.collect::<Vec<_>>().join(", ").as_str().into()
    };
    Value::map(headers.keys().map(|name| (name.as_str().into(), joined(name))).collect())
}

/// Decodes a query as browsers do. The values of a repeated name are joined with commas, so that
/// each name's value is text, whatever the sender does.
fn query_of(uri: &Uri) -> Result<Value, Problem> {
    let Query(pairs) = Query::<Vec<(String, String)>>::try_from_uri(uri)
        .map_err(|error| Problem::bad_request(error.body_text()))?;
    let mut by_name: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (name, value) in pairs {
        by_name.entry(name).or_default().push(value);
    }
    let entry = |(name, values): (String, Vec<_>)| (name.into(), values.join(",").as_str().into());
    Ok(Value::map(by_name.into_iter().map(entry).collect()))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Wanted {
    workflow: String,
    /// The run's idempotency key.
    request_id: Option<serde_json::Value>,
    #[schemars(with = "Option<serde_json::Value>")]
    input: Option<Box<RawValue>>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub(super) struct Done {
    status: &'static str,
    /// In seconds.
    latency: f64,
}

/// Runs a workflow, and answers as FaaSFlow's gateway does.
pub(super) async fn gateway(
    State(starter): State<Arc<RunStarter>>,
    caller: Caller,
    headers: HeaderMap,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Problem> {
    let bad = |error: &dyn std::fmt::Display| {
        Problem::bad_request(format!("send {{\"workflow\", \"request_id\"}}: {error}"))
    };
    let Wanted { workflow, request_id, input } =
        serde_json::from_slice(&body?).map_err(|error| bad(&error))?;
    caller.check(&workflow)?;
    starter
        .nodes
        .cluster
        .borrow()
        .active(&workflow)
        .ok_or_else(|| views::unknown_workflow(&workflow))?;
    // A new request is built, since it may be passed on to the workflow's coordinator.
    let mut request = Request::post(format!("/v1/workflows/{workflow}/invoke"));
    if let Some(caller) = headers.get("traceparent") {
        request = request.header("traceparent", caller);
    }
    if let Some(token) = headers.get(header::AUTHORIZATION) {
        request = request.header(header::AUTHORIZATION, token);
    }
    if let Some(id) = request_id {
        let key = id.as_str().map_or_else(|| id.to_string(), str::to_owned);
        request = request.header("idempotency-key", key.into_bytes());
    }
    let request =
        request.body(Body::from(input.map(|input| input.get().to_owned()).unwrap_or_default()));
    let began = Instant::now();
    let answer =
        starting::run_to_end(&starter, workflow.into(), request.map_err(|error| bad(&error))?)
            .await?;
    if !answer.status().is_success() {
        return Ok(answer);
    }
    let mut done = json_response(Done { status: "ok", latency: began.elapsed().as_secs_f64() });
    answer
        .headers()
        .get("levada-run")
        .inspect(|run| _ = done.headers_mut().insert("levada-run", (*run).clone()));
    Ok(done)
}
