//! QUIC with mutual TLS, and the frames on its streams.

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Connection, Endpoint, EndpointConfig, MtuDiscoveryConfig, TransportConfig};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::NodeId;

/// The version of the peer and control protocols. TLS refuses a party that speaks another.
const PROTOCOL: &[u8] = b"levada/1";

pub const CONTROLLER_NAME: &str = "controller.levada";

const MAX_FRAME_BYTES: usize = 64 << 20;

/// Enough for jumbo frames and loopback; path discovery finds what a link really carries.
const MAX_DATAGRAM_BYTES: u16 = 6500;

/// The name in a node's certificate.
pub fn node_name(node: NodeId) -> String {
    format!("node-{}.levada", node.0)
}

/// A member's certificate and key, and the cluster's root certificate, all in DER.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub root: Vec<u8>,
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

/// Binds one port for both HTTP and QUIC. Port 0 stands for any that is free for both.
pub fn bind(address: SocketAddr) -> io::Result<(TcpListener, UdpSocket)> {
    let mut tries_left = if address.port() == 0 { 20 } else { 0 };
    loop {
        let tcp = TcpListener::bind(address)?;
        tcp.set_nonblocking(true)?;
        match UdpSocket::bind(tcp.local_addr()?) {
            Err(_) if tries_left > 0 => tries_left -= 1,
            udp => return Ok((tcp, udp?)),
        }
    }
}

/// An endpoint that talks only to holders of a certificate from the same root.
pub fn endpoint(socket: UdpSocket, identity: &Identity) -> io::Result<Endpoint> {
    let (server, client) = configs(identity).map_err(io::Error::other)?;
    let state = quinn::udp::UdpSocketState::new((&socket).into())?;
    // The kernel caps these at its own maximum. Small buffers drop packets in a bulk transfer.
    state.set_recv_buffer_size((&socket).into(), 8 << 20)?;
    state.set_send_buffer_size((&socket).into(), 8 << 20)?;
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(MAX_DATAGRAM_BYTES).map_err(io::Error::other)?;
    let mut endpoint = Endpoint::new(config, Some(server), socket, Arc::new(quinn::TokioRuntime))?;
    endpoint.set_default_client_config(client);
    Ok(endpoint)
}

#[allow(deprecated, reason = "only because ring has no post-quantum algorithms")]
pub fn crypto_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn configs(
    identity: &Identity,
) -> Result<(quinn::ServerConfig, quinn::ClientConfig), Box<dyn std::error::Error + Send + Sync>> {
    let provider = Arc::new(crypto_provider());
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from(identity.root.clone()))?;
    let roots = Arc::new(roots);
    let chain = vec![CertificateDer::from(identity.certificate.clone())];
    let key = PrivateKeyDer::try_from(identity.key.clone())?;

    let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
    let mut server = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(clients.build()?)
        .with_single_cert(chain.clone(), key.clone_key())?;
    server.alpn_protocols = vec![PROTOCOL.to_vec()];
    let mut client = rustls::ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, key)?;
    client.alpn_protocols = vec![PROTOCOL.to_vec()];

    let transport = Arc::new(transport()?);
    let mut server =
        quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(server)?));
    server.transport_config(transport.clone());
    let mut client = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(client)?));
    client.transport_config(transport);
    Ok((server, client))
}

/// quinn's defaults suit the internet; these suit one network.
fn transport() -> Result<TransportConfig, quinn::VarIntBoundsExceeded> {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_DATAGRAM_BYTES);
    let mut transport = TransportConfig::default();
    transport
        .initial_rtt(Duration::from_millis(5))
        .keep_alive_interval(Some(Duration::from_secs(2)))
        .max_idle_timeout(Some(Duration::from_secs(30).try_into()?))
        .stream_receive_window((4u32 << 20).into())
        .send_window(32 << 20)
        .max_concurrent_uni_streams(16u32.into())
        .mtu_discovery_config(Some(discovery));
    Ok(transport)
}

pub async fn connect(endpoint: &Endpoint, to: SocketAddr, name: &str) -> io::Result<Connection> {
    Ok(endpoint.connect(to, name).map_err(io::Error::other)?.await?)
}

/// Whether the other side's certificate was issued to this node.
pub fn is_node(connection: &Connection, node: NodeId) -> bool {
    let check = || {
        let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?;
        let certificate = ParsedCertificate::try_from(chain.first()?).ok()?;
        let name = ServerName::try_from(node_name(node)).ok()?;
        rustls::client::verify_server_name(&certificate, &name).ok()
    };
    check().is_some()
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
    let mut frame = vec![0; checked_length(stream.read_u32_le().await? as usize)?];
    stream.read_exact(&mut frame).await?;
    postcard::from_bytes(&frame).map_err(io::Error::other)
}

fn checked_length(length: usize) -> io::Result<usize> {
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::other(format!("a message of {length} bytes is over the limit")));
    }
    Ok(length)
}
