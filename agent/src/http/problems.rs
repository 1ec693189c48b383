//! The HTTP status and message of each refusal.

use axum::http::StatusCode;
use levada_api::{Problem, views};
use levada_home::Refusal;

use crate::admission::Rejection;

pub(super) fn unknown_run(id: &str) -> Problem {
    Problem::not_found(format!("no run `{id}` is kept; `levada runs` lists those that are"))
}

pub(super) fn refused(refusal: Refusal) -> Problem {
    let status = match refusal {
        Refusal::Full | Refusal::MailboxFull | Refusal::TooManyKeys(_) => {
            StatusCode::TOO_MANY_REQUESTS
        }
        Refusal::Disk(_) | Refusal::NotYetDurable(..) => StatusCode::INSUFFICIENT_STORAGE,
        Refusal::KeyReused | Refusal::SignalKeyReused => StatusCode::UNPROCESSABLE_ENTITY,
        Refusal::KeyElsewhere(_)
        | Refusal::Loading
        | Refusal::Unavailable(_)
        | Refusal::Moved
        | Refusal::KeyTaken => StatusCode::SERVICE_UNAVAILABLE,
        Refusal::KeyOnly(..) => StatusCode::GONE,
        Refusal::Unknown => StatusCode::NOT_FOUND,
        Refusal::UnknownStep(_) | Refusal::BadInput(_) => StatusCode::BAD_REQUEST,
        Refusal::Unreadable(_) => StatusCode::INTERNAL_SERVER_ERROR,
        Refusal::NotFailed
        | Refusal::AtLimit(_)
        | Refusal::NotDurable
        | Refusal::NoVersion(_)
        | Refusal::Ended
        | Refusal::ParentUnderWay(_) => StatusCode::CONFLICT,
    };
    Problem::new(status, refusal.to_string())
}

impl From<Rejection> for Problem {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Refused(refusal) => refused(refusal),
            Rejection::UnknownWorkflow(name) => views::unknown_workflow(&name),
            Rejection::Closed(_) | Rejection::NotLoaded(_) | Rejection::NotCoordinator(_) => {
                Self::unavailable(rejection.to_string())
            }
        }
    }
}
