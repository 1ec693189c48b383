//! One port: plain HTTP for connections to a loopback address, and TLS for all others.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use levada_proto::cluster::scheme;
use levada_proto::tls::Credentials;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 1024;

pub async fn serve(
    tcp: TcpListener,
    credentials: Arc<Credentials>,
    routes: Router,
) -> io::Result<()> {
    let tls = TlsAcceptor::from(Arc::new(credentials.for_https()));
    axum::serve(Port { tcp, tls, handshakes: JoinSet::new() }, routes.into_make_service()).await
}

struct Port {
    tcp: TcpListener,
    tls: TlsAcceptor,
    handshakes: JoinSet<io::Result<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl Listener for Port {
    type Io = Either<TcpStream, Box<TlsStream<TcpStream>>>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let has_room = self.handshakes.len() < MAX_HANDSHAKES;
            tokio::select! {
                (stream, peer) = Listener::accept(&mut self.tcp), if has_room => {
                    _ = stream.set_nodelay(true);
                    if stream.local_addr().is_ok_and(|local| scheme(local) == "http") {
                        return (Either::Left(stream), peer);
                    }
                    let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, self.tls.accept(stream));
                    self.handshakes.spawn(async move { Ok((handshake.await??, peer)) });
                }
                Some(shaken) = self.handshakes.join_next() => {
                    if let Ok(Ok((stream, peer))) = shaken {
                        return (Either::Right(Box::new(stream)), peer);
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}
