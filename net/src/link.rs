//! QUIC with mutual TLS, and the frames on its streams.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{
    Connection, ConnectionError, Endpoint, EndpointConfig, MtuDiscoveryConfig, TransportConfig,
    TransportErrorCode,
};
use quinn_proto::HashedConnectionIdGenerator;
use rustls::pki_types::CertificateDer;
use rustls::server::ParsedCertificate;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::tls::{self, Admit, Credentials, Pin};
use levada_proto::NodeId;

/// The version of the peer and control protocols. TLS refuses a party that speaks another.
const PROTOCOL: &[u8] = b"levada/2";

const MAX_FRAME_BYTES: usize = 64 << 20;

/// The largest datagram, which is enough for jumbo frames and loopback. Path discovery finds what a
/// link really carries.
const MAX_DATAGRAM_BYTES: u16 = 6500;

/// The size of the UDP socket's buffers, which the kernel caps at its own maximum. Small buffers
/// drop packets in a bulk transfer.
pub const SOCKET_BUFFER_BYTES: usize = 8 << 20;

/// How much of one stream may be in flight. Small messages queue behind that much of a large value.
const STREAM_WINDOW_BYTES: u32 = 1 << 20;

/// How long one attempt to connect may take. QUIC waits ever longer between its own tries, so a
/// caller does better to start over.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a party may be silent before it counts as lost, and its work goes to others.
const SILENCE: Duration = Duration::from_secs(3);
const KEEP_ALIVE: Duration = Duration::from_millis(400);

/// The most requests that are under way to one party. Each allowed one takes a little memory, used
/// or not.
const MAX_REQUESTS: u32 = 2048;

/// Binds one port for both HTTP and QUIC. Port 0 stands for any that is free for both.
pub fn bind(address: SocketAddr) -> io::Result<(TcpListener, UdpSocket)> {
    let once = || {
        let tcp = TcpListener::bind(address)?;
        tcp.set_nonblocking(true)?;
        UdpSocket::bind(tcp.local_addr()?).map(|udp| (tcp, udp))
    };
    let retries = if address.port() == 0 { 20 } else { 0 };
    (0..retries).fold(once(), |bound, _| bound.or_else(|_| once())).map_err(|error| {
        io::Error::other(format!(
            "cannot listen on {address}: {error}; choose another with --listen"
        ))
    })
}

/// Returns the address at which others reach a listener: the given one, else its own, else the one
/// from which this host reaches `toward` or the world.
pub fn advertised(
    listener: SocketAddr,
    given: Option<IpAddr>,
    toward: Option<SocketAddr>,
) -> io::Result<SocketAddr> {
    let by_route = || {
        // These addresses are reserved for documentation, and connecting a UDP socket sends
        // nothing.
        let world = match listener {
            SocketAddr::V4(_) => (Ipv4Addr::new(192, 0, 2, 1), 9).into(),
            SocketAddr::V6(_) => (Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1), 9).into(),
        };
        let socket = UdpSocket::bind((listener.ip(), 0))?;
        socket.connect(toward.unwrap_or(world)).and_then(|()| socket.local_addr())
    };
    let ip = match given.or(Some(listener.ip()).filter(|ip| !ip.is_unspecified())) {
        Some(ip) => ip,
        None => by_route().map(|own| own.ip()).map_err(|error| {
            io::Error::other(format!(
                "cannot tell this host's address: {error}; give it with --advertise"
            ))
        })?,
    };
    Ok(SocketAddr::new(ip.to_canonical(), listener.port()))
}

/// Makes an endpoint that dials only holders of a certificate from the same root.
pub fn endpoint(
    socket: UdpSocket,
    credentials: &Arc<Credentials>,
    admit: Admit,
) -> io::Result<Endpoint> {
    let (mut server, client) = credentials.for_quic(admit).map_err(io::Error::other)?;
    server.alpn_protocols = vec![PROTOCOL.to_vec()];
    let server = QuicServerConfig::try_from(server).map_err(io::Error::other)?;
    let mut server = quinn::ServerConfig::with_crypto(Arc::new(server));
    server.transport_config(transport()?);

    let state = quinn::udp::UdpSocketState::new((&socket).into())?;
    state.set_recv_buffer_size((&socket).into(), SOCKET_BUFFER_BYTES)?;
    state.set_send_buffer_size((&socket).into(), SOCKET_BUFFER_BYTES)?;
    // With the same keys after a restart, the endpoint resets its old connections instead of
    // letting them time out.
    let (id_key, reset_key) = credentials.secret.split_first_chunk().expect("it is 32 bytes");
    let mut config =
        EndpointConfig::new(Arc::new(ring::hmac::Key::new(ring::hmac::HMAC_SHA256, reset_key)));
    let id_key = u64::from_le_bytes(*id_key);
    config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)));
    config.max_udp_payload_size(MAX_DATAGRAM_BYTES).map_err(io::Error::other)?;
    let mut endpoint = Endpoint::new(config, Some(server), socket, Arc::new(quinn::TokioRuntime))?;
    endpoint.set_default_client_config(client_config(client)?);
    Ok(endpoint)
}

/// Makes an endpoint with no certificate, for dialling the controller of the cluster with this pin.
pub fn newcomer_endpoint(controller: SocketAddr, pin: Pin) -> io::Result<Endpoint> {
    let any: IpAddr = if controller.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let mut endpoint = Endpoint::client((any, 0).into())?;
    endpoint.set_default_client_config(client_config(pin.client_config(tls::CONTROLLER_NAME))?);
    Ok(endpoint)
}

fn client_config(mut tls: rustls::ClientConfig) -> io::Result<quinn::ClientConfig> {
    tls.alpn_protocols = vec![PROTOCOL.to_vec()];
    let mut client = quinn::ClientConfig::new(Arc::new(
        QuicClientConfig::try_from(tls).map_err(io::Error::other)?,
    ));
    client.transport_config(transport()?);
    Ok(client)
}

/// Returns transport settings for one local network. quinn's defaults suit the internet.
fn transport() -> io::Result<Arc<TransportConfig>> {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_DATAGRAM_BYTES);
    let mut transport = TransportConfig::default();
    transport
        .initial_rtt(Duration::from_millis(5))
        .keep_alive_interval(Some(KEEP_ALIVE))
        .max_idle_timeout(Some(SILENCE.try_into().map_err(io::Error::other)?))
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .send_window(32 << 20)
        .max_concurrent_uni_streams(16u32.into())
        .max_concurrent_bidi_streams(MAX_REQUESTS.into())
        .mtu_discovery_config(Some(discovery));
    Ok(Arc::new(transport))
}

pub async fn connect(endpoint: &Endpoint, to: SocketAddr, name: &str) -> io::Result<Connection> {
    let connecting = endpoint.connect(to, name).map_err(io::Error::other)?;
    let no_answer = |_| io::Error::new(io::ErrorKind::TimedOut, "it does not answer on UDP");
    tokio::time::timeout(CONNECT_TIMEOUT, connecting).await.map_err(no_answer)?.map_err(explain)
}

/// Accepts a connection. Warns, once, if the caller runs a release with another protocol.
pub async fn accept(incoming: quinn::Incoming) -> io::Result<Connection> {
    let from = incoming.remote_address();
    let accepted = incoming.await.map_err(explain);
    accepted.inspect_err(|error| warn_of_other_release(from, error))
}

/// Warns if `error` says that the party runs another protocol. Such a party tries again several
/// times a second, so each is named only once.
pub fn warn_of_other_release(party: SocketAddr, error: &io::Error) {
    static NAMED: Mutex<BTreeSet<SocketAddr>> = Mutex::new(BTreeSet::new());
    const MOST_NAMED: usize = 1000;
    let is_new =
        |mut named: MutexGuard<BTreeSet<_>>| named.len() < MOST_NAMED && named.insert(party);
    if error.kind() == io::ErrorKind::Unsupported && NAMED.lock().is_ok_and(is_new) {
        tracing::warn!("{party} counts as lost: {error}");
    }
}

fn explain(error: ConnectionError) -> io::Error {
    /// The TLS alert `no_application_protocol`.
    const NO_PROTOCOL: u8 = 120;
    let code = match &error {
        ConnectionError::ConnectionClosed(close) => close.error_code,
        ConnectionError::TransportError(own) => own.code,
        _ => return error.into(),
    };
    if code == TransportErrorCode::CONNECTION_REFUSED {
        return io::Error::new(io::ErrorKind::ConnectionRefused, "it does not lead now");
    }
    if code != TransportErrorCode::crypto(NO_PROTOCOL) {
        return error.into();
    }
    let message = "it runs a release with another protocol; bring both to the same release";
    io::Error::new(io::ErrorKind::Unsupported, message)
}

/// True if the other side's certificate was issued to `node`.
pub fn is_node(connection: &Connection, node: NodeId) -> bool {
    certificate(connection).is_some_and(|own| tls::check_name(&own, &tls::node_name(node)).is_ok())
}

/// Returns the P-256 public key in the other side's certificate.
pub fn public_key(connection: &Connection) -> Option<Vec<u8>> {
    const POINT_BYTES: usize = 65;
    let certificate = certificate(connection)?;
    let info = ParsedCertificate::try_from(&certificate).ok()?.subject_public_key_info();
    Some(info.last_chunk::<POINT_BYTES>()?.to_vec())
}

fn certificate(connection: &Connection) -> Option<CertificateDer<'static>> {
    connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?.into_iter().next()
}

/// Appends a length and the encoded message.
pub fn put_frame(out: &mut Vec<u8>, message: &impl Serialize) -> io::Result<()> {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    postcard::to_io(message, &mut *out).map_err(io::Error::other)?;
    let length = checked_length(out.len() - start - 4)? as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

pub async fn write_frame(
    stream: &mut quinn::SendStream,
    message: &impl Serialize,
) -> io::Result<()> {
    let mut frame = Vec::new();
    put_frame(&mut frame, message)?;
    Ok(stream.write_all(&frame).await?)
}

pub async fn read_frame<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    let length = checked_length(stream.read_u32_le().await? as usize)?;
    // Grows as bytes come, so that a length alone cannot take memory.
    let mut frame = Vec::with_capacity(length.min(4096));
    if stream.take(length as u64).read_to_end(&mut frame).await? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    postcard::from_bytes(&frame).map_err(io::Error::other)
}

fn checked_length(length: usize) -> io::Result<usize> {
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::other(format!("a message of {length} bytes is over the limit")));
    }
    Ok(length)
}
