//! Counts the requests for a new run that this agent turns away, or passes on and sees refused.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;

use crate::observe::Metrics;

pub(super) async fn count(
    State(metrics): State<Arc<Metrics>>,
    request: Request,
    next: Next,
) -> Response {
    let uri = request.uri().clone();
    let response = next.run(request).await;
    let counter = metrics.refused_runs.iter().find(|(status, _)| response.status() == *status);
    if let Some((_, counter)) = counter.filter(|_| starts_a_run(uri.path())) {
        counter.inc();
    }
    response
}

fn starts_a_run(path: &str) -> bool {
    matches!(
        Vec::from_iter(path.split('/').skip(1))[..],
        ["v1", "workflows", _, "runs" | "invoke"]
            | ["v1", "hooks", _]
            | ["v1", "runs", _, "rerun"]
            | ["run"]
    )
}
