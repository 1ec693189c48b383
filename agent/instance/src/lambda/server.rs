//! The routes of the Lambda Runtime API, each of which becomes a `Request`.

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use levada_proto::Failure;
use levada_system::blocking;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::answer::{self, Payload};
use super::caller;

const MAX_CONNECTIONS: usize = 16;
/// How often a connection's owner is looked up. The kernel's table of sockets may skip a row while
/// others come and go.
const LOOKS: usize = 3;

pub(crate) enum Request {
    Next(oneshot::Sender<Response>),
    /// The answer to the call with this id.
    Answer(String, Result<Payload, Box<Failure>>),
    InitFailed(Box<Failure>),
}

type Requests = State<mpsc::Sender<Request>>;

/// Serves the API. With an `owner`, only that process and its descendants may connect.
pub(crate) async fn serve(
    listener: TcpListener,
    owner: Option<u32>,
    requests: mpsc::Sender<Request>,
) {
    let routes = Router::new()
        .route("/2018-06-01/runtime/invocation/next", get(next))
        .route("/2018-06-01/runtime/invocation/{id}/response", post(response))
        .route("/2018-06-01/runtime/invocation/{id}/error", post(error))
        .route("/2018-06-01/runtime/init/error", post(init_error))
        .with_state(requests);
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => accepted,
            Some(_) = connections.join_next() => continue,
        };
        let (Ok((stream, client)), Ok(server)) = (accepted, listener.local_addr()) else {
            // The process is out of descriptors for now.
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            continue;
        };
        let routes = TowerToHyperService::new(routes.clone());
        connections.spawn(async move {
            let is_from = move |pid| {
                move || (0..LOOKS).any(|_| caller::is_within(pid, client, server).unwrap_or(false))
            };
            if let Some(pid) = owner
                && !blocking(is_from(pid)).await
            {
                return;
            }
            if stream.set_nodelay(true).is_ok() {
                let mut http = hyper::server::conn::http1::Builder::new();
                // Some runtimes look for header names as AWS spells them.
                _ = http
                    .title_case_headers(true)
                    .serve_connection(TokioIo::new(stream), routes)
                    .await;
            }
        });
    }
}

async fn next(State(requests): Requests) -> Response {
    let (reply, invocation) = oneshot::channel();
    _ = requests.send(Request::Next(reply)).await;
    invocation.await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

async fn response(
    requests: Requests,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    accept(requests, Request::Answer(id, answer::response(&headers, body).await)).await
}

async fn error(
    requests: Requests,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    accept(requests, Request::Answer(id, Err(answer::error(&headers, body).await))).await
}

async fn init_error(requests: Requests, headers: HeaderMap, body: Body) -> Response {
    accept(requests, Request::InitFailed(answer::error(&headers, body).await)).await
}

async fn accept(State(requests): Requests, ask: Request) -> Response {
    _ = requests.send(ask).await;
    (StatusCode::ACCEPTED, levada_api::json_response(serde_json::json!({"status": "OK"})))
        .into_response()
}
