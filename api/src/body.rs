//! Refusing a body that is too large before it is read.

use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{Next, from_fn};
use axum::routing::MethodRouter;

use crate::Problem;

pub fn declared_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

pub fn with_body_limit<S: Clone + Send + Sync + 'static>(
    route: MethodRouter<S>,
    bytes: usize,
) -> MethodRouter<S> {
    let check = move |request: Request, next: Next| async move {
        if declared_length(request.headers()) > Some(bytes as u64) {
            return Err(Problem::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over the limit of {} MiB", bytes >> 20),
            ));
        }
        Ok(next.run(request).await)
    };
    route.layer(
        tower::ServiceBuilder::new().layer(from_fn(check)).layer(DefaultBodyLimit::max(bytes)),
    )
}
