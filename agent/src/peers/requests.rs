//! HTTP between agents: each request has a QUIC stream of its own.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use axum::response::Response;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use quinn::Connection;
use tokio::task::JoinSet;

use super::context::LinkContext;

/// How long to wait for a stream, when all that the peer allows are in use.
const STREAM_WAIT: Duration = Duration::from_secs(1);

/// Sends a request. Fails with `WouldBlock` if too many are under way.
pub(super) async fn ask(connection: Connection, mut request: Request) -> io::Result<Response> {
    let opened = tokio::time::timeout(STREAM_WAIT, connection.open_bi()).await;
    let (send, receive) = opened.map_err(|_| io::ErrorKind::WouldBlock)??;
    let stream = TokioIo::new(tokio::io::join(receive, send));
    let (mut client, driver) =
        hyper::client::conn::http1::handshake(stream).await.map_err(io::Error::other)?;
    tokio::spawn(driver);
    for name in [header::CONNECTION, header::EXPECT] {
        request.headers_mut().remove(name);
    }
    let mut response = client.send_request(request).await.map_err(io::Error::other)?;
    response.headers_mut().remove(header::CONNECTION);
    Ok(response.map(Body::new))
}

pub(super) async fn answer_all(
    connection: &Connection,
    context: &LinkContext,
) -> io::Result<Infallible> {
    let mut answers = JoinSet::new();
    loop {
        let (mut send, mut receive) = tokio::select! {
            stream = connection.accept_bi() => stream?,
            Some(_) = answers.join_next() => continue,
        };
        let routes = TowerToHyperService::new(context.routes.wait().await.clone());
        answers.spawn(async move {
            let stream = TokioIo::new(tokio::io::join(&mut receive, &mut send));
            _ = hyper::server::conn::http1::Builder::new().serve_connection(stream, routes).await;
            drop(send);
            // The rest is read, since a peer that is cut off while it sends would not read a
            // refusal.
            _ = tokio::io::copy(&mut receive, &mut tokio::io::sink()).await;
        });
    }
}
