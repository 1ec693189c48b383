//! Passes changes to the cluster on to the controller.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use levada_api::Problem;
use levada_proto::control::Request;

use super::Api;

pub(super) async fn to_controller(
    State(api): State<Arc<Api>>,
    Parts { method, uri, headers, .. }: Parts,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Problem> {
    let authorization = headers.get(header::AUTHORIZATION).map(|value| value.as_bytes().to_vec());
    let request = Request::Http {
        method: method.to_string(),
        uri: uri.path().to_owned(),
        authorization: authorization.unwrap_or_default(),
    };
    let (status, body) = api.controller.forward(&request, body?).await.map_err(|error| {
        Problem::unavailable(format!("that needs the controller, which cannot be reached: {error}"))
    })?;
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    let kind = if status.is_success() { "application/json" } else { "application/problem+json" };
    Ok((status, [(header::CONTENT_TYPE, kind)], body).into_response())
}
