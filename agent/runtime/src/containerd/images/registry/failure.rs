//! Why a request to a registry or its token service failed, and whether to make it again.

use std::error::Error;
use std::time::Duration;

use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Response, StatusCode};
use serde_json::Value;

const MAX_ERROR_BYTES: usize = 64 << 10;
const MAX_QUOTED_CHARACTERS: usize = 300;

pub(super) struct Failure {
    pub cause: String,
    /// The least pause before another try, or `None` if that would not help.
    pub retry_after: Option<Duration>,
}

impl Failure {
    pub fn lasting(cause: String) -> Self {
        Self { cause, retry_after: None }
    }

    /// Describes an answer that is no success. `who` gave it.
    fn of_answer(who: &str, status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Self {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        // Registries have one form of error, and OAuth 2 has another.
        let places = ["/errors/0/message", "/error_description", "/details", "/error", "/message"];
        let message = places.iter().find_map(|place| json.pointer(place)?.as_str());
        let text = String::from_utf8_lossy(body);
        let said = message.unwrap_or(&text).trim().chars().take(MAX_QUOTED_CHARACTERS);
        let said = String::from_iter(said);
        let quoted = if said.is_empty() { said } else { format!(", {said:?}") };
        let may_pass = status.is_server_error()
            || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS);
        let seconds = headers.get(RETRY_AFTER).and_then(|text| text.to_str().ok()?.parse().ok());
        Self {
            cause: format!("{who} says {status}{quoted}"),
            retry_after: may_pass.then(|| Duration::from_secs(seconds.unwrap_or(0))),
        }
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        // The URL of a redirect may hold a signature.
        let error = error.without_url();
        let causes = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        let may_pass = !error.is_builder() && !error.is_redirect();
        Self { cause, retry_after: may_pass.then_some(Duration::ZERO) }
    }
}

/// Turns an answer that is no success into a failure.
pub(super) async fn check(who: &str, response: Response) -> Result<Response, Failure> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let headers = response.headers().clone();
    let said = body(response, MAX_ERROR_BYTES).await.unwrap_or_default();
    Err(Failure::of_answer(who, status, &headers, &said))
}

/// Reads an answer that should be short.
pub(super) async fn body(mut response: Response, max_bytes: usize) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        bytes.extend(chunk);
        if bytes.len() > max_bytes {
            return Err(Failure::lasting(format!("its answer is over {} KiB", max_bytes >> 10)));
        }
    }
    Ok(bytes)
}
