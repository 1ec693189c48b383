//! Reads requests' bodies, and refuses one that is too large before it is read.

use std::error::Error;

use axum::RequestExt;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{Next, from_fn};
use axum::routing::MethodRouter;
use futures_util::{Stream, TryStreamExt};
use http_body_util::LengthLimitError;
use levada_system::blocking_if_large;

use crate::Problem;

/// Extracts a whole body, as `Bytes` does, but joins the chunks of a large one on another thread.
pub struct WholeBody(pub Bytes);

impl<S: Sync> FromRequest<S> for WholeBody {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        Ok(Self(join_chunks(body_chunks(request).try_collect().await?).await))
    }
}

/// Returns a body's chunks as they arrive, up to its limit.
pub fn body_chunks(request: Request) -> impl Stream<Item = Result<Bytes, Problem>> {
    request.into_limited_body().into_data_stream().map_err(unreadable)
}

fn unreadable(error: axum::Error) -> Problem {
    let mut causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    let is_too_large = causes.any(|cause| cause.is::<LengthLimitError>());
    let status = if is_too_large { StatusCode::PAYLOAD_TOO_LARGE } else { StatusCode::BAD_REQUEST };
    Problem::new(status, format!("the body cannot be read: {error}"))
}

/// Joins chunks into one buffer, on another thread if they are large.
pub async fn join_chunks(mut chunks: Vec<Bytes>) -> Bytes {
    if chunks.len() <= 1 {
        return chunks.pop().unwrap_or_default();
    }
    let length: usize = chunks.iter().map(Bytes::len).sum();
    blocking_if_large(length as u64, move || chunks.concat().into()).await
}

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
