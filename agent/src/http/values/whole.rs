//! One value of a run, whole: where it is, and the routes for it and for its bytes.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use levada_api::{Caller, Problem, Segments, json_response};
use levada_home::Run;
use levada_proto::{NodeId, RunId};
use levada_steplog::Position;
use levada_system::blocking;
use serde::{Deserialize, Serialize};

use super::attempts::arguments_at;
use super::shown::{Links, Masked, unreadable};
use super::sources::{Execution, Sources};

/// Where a value of a run is. In a path, it is its JSON in hexadecimal.
#[derive(Serialize, Deserialize)]
pub(super) enum Location {
    Input,
    /// The arguments of a failed attempt in that node's step log, with their size.
    StepLog(NodeId, Position, u64),
    /// A step's arguments or result in the home's records, as they were in that redrive.
    Records {
        of: Execution,
        redrive: u32,
        is_result: bool,
    },
}

impl Location {
    pub fn links(&self, run: RunId) -> Links {
        let (path, query) = match self {
            Self::Input => ("input".to_owned(), "?describe=true"),
            _ => (format!("values/{}", hex::encode(serde_json::json!(self).to_string())), ""),
        };
        let path = format!("/v1/runs/{run}/{path}");
        Links { value: format!("{path}{query}"), blobs: format!("{path}/blobs") }
    }

    fn parse(text: &str) -> Result<Self, Problem> {
        let location = hex::decode(text).ok().and_then(|json| serde_json::from_slice(&json).ok());
        location.ok_or_else(|| Problem::not_found("no such value; use the `url` that a step gives"))
    }

    /// Reads the value, and masks it.
    pub async fn read(&self, sources: &Sources, run: &Run) -> Result<Arc<Masked>, Problem> {
        let _permit = sources.permits.acquire().await;
        let key = (self.links(run.id).value, sources.records.nodes.cluster.borrow().revision);
        if let Some(masked) = sources.recent.get(&key) {
            return Ok(masked);
        }
        let gone = || Problem::new(StatusCode::GONE, "that value is no longer on record");
        let version = sources.version(run).await;
        let mask = sources.records.masks.for_values(run, version.as_ref()).await?;
        let masked = match self {
            Self::Input => {
                let input = sources.input(run).await?;
                blocking(move || Masked::whole(&input, &mask)).await
            }
            &Self::StepLog(node, position, size) => {
                let kept = arguments_at(&sources.records, run.id, node, position).await?;
                let kept = kept.ok_or_else(gone)?;
                blocking(move || Masked::kept(&kept, size, &mask)).await
            }
            Self::Records { redrive, .. } if *redrive != run.head.redrives => return Err(gone()),
            Self::Records { of, is_result, .. } => {
                let found = sources.on_record(run, version.as_ref(), of).await;
                let [arguments, result] =
                    found.map_err(|why| unreadable("the run's records", why))?;
                let value = if *is_result { result } else { arguments }.ok_or_else(gone)?;
                blocking(move || Masked::whole(&value, &mask)).await
            }
        };
        let masked = Arc::new(masked.map_err(|error| unreadable("the value", error))?);
        if masked.json.blobs.len() > 1 {
            sources.recent.add(key, masked.clone()).await;
        }
        Ok(masked)
    }
}

pub(super) async fn show(
    State(sources): State<Arc<Sources>>,
    path: Segments<(String, String)>,
    caller: Caller,
) -> Result<Response, Problem> {
    let (id, value) = path?.0;
    let (run, location) = (sources.find(&id, &caller).await?, Location::parse(&value)?);
    let (masked, links) = (location.read(&sources, &run).await?, location.links(run.id));
    Ok(blocking(move || json_response(masked.show(Some(links), usize::MAX))).await)
}

pub(super) async fn blob(
    State(sources): State<Arc<Sources>>,
    path: Segments<(String, String, String)>,
    caller: Caller,
) -> Result<Response, Problem> {
    let (id, value, blob) = path?.0;
    let run = sources.find(&id, &caller).await?;
    Location::parse(&value)?.read(&sources, &run).await?.blob(&blob).await
}
