//! Turns the outcomes of changes into HTTP responses.

use std::io::ErrorKind;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use levada_api::{Problem, views};

use crate::error::Error;

pub(super) type Answer = Result<Response, Problem>;

/// Makes a change in a task of its own, so that a client that hangs up leaves no change half made.
pub(super) async fn run_detached(
    change: impl Future<Output = Result<Response, Error>> + Send + 'static,
) -> Answer {
    let outcome = tokio::spawn(change).await;
    Ok(outcome
        .map_err(|panic| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, panic.to_string()))??)
}

pub(super) fn no_content() -> Response {
    StatusCode::NO_CONTENT.into_response()
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::UnknownWorkflow(name) => return views::unknown_workflow(name),
            Error::UnknownNode(_) | Error::UnknownToken(_) | Error::UnknownSecret(_) => {
                StatusCode::NOT_FOUND
            }
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Refused { .. } | Error::Unfit { .. } => StatusCode::UNPROCESSABLE_ENTITY,
            Error::Conflict(_) => StatusCode::CONFLICT,
            Error::NoNodes | Error::NodeLost | Error::Deposed => StatusCode::SERVICE_UNAVAILABLE,
            Error::Forbidden(_)
            | Error::BadJoinToken
            | Error::BadControllerToken
            | Error::Removed
            | Error::IdTaken(_) => StatusCode::FORBIDDEN,
            Error::Io(cause) if cause.kind() == ErrorKind::NotConnected => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Error::Io(_) | Error::Certificate(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error.to_string())
    }
}
