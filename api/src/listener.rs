//! One port: plain HTTP for connections to a loopback address, and TLS for all others.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use futures_util::TryFutureExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use levada_net::tls::Credentials;
use levada_proto::cluster::scheme;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutStream;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower_http::timeout::RequestBodyTimeout;

use crate::unread;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The time limit for a request's whole head, counted from the end of the last answer, and for any
/// progress in a body.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_HEAD_BYTES: usize = 32 << 10;
/// The most open connections. It exceeds the runs under way, as each may have a client waiting.
const MAX_CONNECTIONS: u64 = 16_384;

/// Serves the routes. Once `closing` is cancelled, takes no more requests, and returns when the
/// last is answered.
pub async fn serve(
    mut tcp: TcpListener,
    credentials: Arc<Credentials>,
    routes: Router,
    closing: CancellationToken,
) {
    let (tls, seats) = (TlsAcceptor::from(Arc::new(credentials.for_https())), max_connections());
    let room = Arc::new(Semaphore::new(seats));
    // Prepare the routes once, or each request would do it again.
    let routes = routes.with_state(());
    let mut accept =
        async || (room.clone().acquire_owned().await, Listener::accept(&mut tcp).await.0);
    while let Some((seat, stream)) = closing.run_until_cancelled(accept()).await {
        _ = stream.set_nodelay(true);
        let (tls, routes, closing) = (tls.clone(), routes.clone(), closing.child_token());
        tokio::spawn(async move {
            if stream.local_addr().is_ok_and(|local| scheme(local) == "http") {
                answer(stream, routes, PATIENCE, closing).await;
            } else if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
                answer(stream, routes, PATIENCE, closing).await;
            }
            drop(seat);
        });
    }
    drop(tcp);
    _ = room.acquire_many(seats as u32).await;
}

/// Returns the limit on connections, which leaves instances and the store their descriptors.
fn max_connections() -> usize {
    (raise_open_files() / 4).min(MAX_CONNECTIONS) as usize
}

/// Raises the limit on open files as far as it goes, and returns the new limit.
pub fn raise_open_files() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Serves one connection. Only the client is ever timed, so a request may wait for its run as long
/// as it likes.
async fn answer(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    routes: Router,
    patience: Duration,
    closing: CancellationToken,
) {
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(patience));
    let routes = TowerToHyperService::new(RequestBodyTimeout::new(routes, patience));
    let service = service_fn(move |request| {
        let (request, ending) = unread::watch(request);
        routes.call(request).map_ok(|response| ending.announce(response))
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(patience).max_header_size(MAX_HEAD_BYTES);
    let mut connection = pin!(http.serve_connection(TokioIo::new(Box::pin(stream)), service));
    if closing.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}

#[cfg(test)]
mod tests {
    use axum::body::Bytes;
    use axum::routing::{get, post};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    const SHORT: Duration = Duration::from_millis(100);

    /// Sends a request and then stalls. Returns what the server has sent by the time it hangs up.
    async fn sent_after(request: &str) -> String {
        let routes = Router::new()
            .route("/", post(async |_: Bytes| "read"))
            .route("/slow", get(async || tokio::time::sleep(SHORT * 3).await))
            .route("/large", get(async || "x".repeat(1 << 20)));
        let (mut client, server) = tokio::io::duplex(4096);
        client.write_all(request.as_bytes()).await.unwrap();
        timeout(PATIENCE, answer(server, routes, SHORT, CancellationToken::new()))
            .await
            .expect("it is still connected");
        let mut sent = String::new();
        client.read_to_string(&mut sent).await.unwrap();
        sent
    }

    #[tokio::test]
    async fn a_client_that_stalls_is_let_go_but_one_that_waits_is_not() {
        assert_eq!(sent_after("").await, "");
        assert_eq!(sent_after("GET /slow HTTP/1.1\r\nhost: ").await, "");
        let half_a_body = "POST / HTTP/1.1\r\ncontent-length: 2\r\n\r\n1";
        assert!(sent_after(half_a_body).await.starts_with("HTTP/1.1 400"));
        assert_eq!(sent_after("GET /large HTTP/1.1\r\n\r\n").await.len(), 4096);
        assert!(sent_after("GET /slow HTTP/1.1\r\n\r\n").await.starts_with("HTTP/1.1 200"));
    }

    /// Sends a whole request that no route takes. Returns the answer's head, and the client.
    async fn refused(headers: &str, bytes: usize) -> (String, tokio::io::DuplexStream) {
        let (mut client, server) = tokio::io::duplex(4096);
        tokio::spawn(answer(server, Router::new(), PATIENCE, CancellationToken::new()));
        let request = format!("POST / HTTP/1.1\r\n{headers}\r\n\r\n{}", "x".repeat(bytes));
        client.write_all(request.as_bytes()).await.expect("it should read the body");
        (head_from(&mut client).await, client)
    }

    async fn head_from(client: &mut tokio::io::DuplexStream) -> String {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(client.read_u8().await.expect("it should answer").into());
        }
        head
    }

    #[tokio::test]
    async fn a_refusal_keeps_the_connection_or_says_that_it_closes() {
        let (head, mut client) = refused("content-length: 500000", 500_000).await;
        assert!(head.starts_with("HTTP/1.1 404") && !head.contains("close"), "{head}");
        client.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        assert!(head_from(&mut client).await.starts_with("HTTP/1.1 404"));

        let waits = ("content-length: 5\r\nexpect: 100-continue", 0);
        for (headers, bytes) in [("content-length: 5000000", 5_000_000), waits] {
            let (head, mut client) = refused(headers, bytes).await;
            assert!(
                head.starts_with("HTTP/1.1 404") && head.contains("connection: close"),
                "{head}"
            );
            assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
        }
    }
}
