//! The `Idempotency-Key` of a request.

use std::sync::Arc;

use axum::http::HeaderMap;
use levada_api::Problem;
use levada_home::Key;
use levada_proto::Value;

use crate::triggers::KEY_PREFIX;

const MAX_KEY_BYTES: usize = 255;

pub(super) fn read(headers: &HeaderMap) -> Result<Option<Arc<str>>, Problem> {
    let mut given = headers.get_all("idempotency-key").iter();
    let Some(first) = given.next() else { return Ok(None) };
    let text = str::from_utf8(first.as_bytes())
        .ok()
        .filter(|text| (1..=MAX_KEY_BYTES).contains(&text.len()));
    let rule = || {
        Problem::bad_request(format!(
            "send one Idempotency-Key, of 1 to {MAX_KEY_BYTES} bytes of UTF-8"
        ))
    };
    match Key::unquote(text.filter(|_| given.next().is_none()).ok_or_else(rule)?) {
        text if text.starts_with(KEY_PREFIX) => {
            Err(Problem::bad_request(format!("keys that begin `{KEY_PREFIX}` are Levada's own")))
        }
        text => Ok(Some(text)),
    }
}

/// Ties a key to the input that came with it.
pub(super) async fn bind(text: Arc<str>, input: &Value) -> Result<Key, Problem> {
    Key::new(text, input).await.map_err(|error| Problem::unavailable(error.to_string()))
}
