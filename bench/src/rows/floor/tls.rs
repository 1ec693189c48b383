//! Bulk data through TLS over TCP, with the agents' own ciphers.

use std::net::TcpStream;
use std::sync::Arc;

use anyhow::Result;
use levada_net::tls::{Credentials, MEMBER_NAME, crypto_provider};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConnection, StreamOwned};

use super::bulk_ms;
use super::quic::identity;

pub fn tls_ms() -> Result<f64> {
    let (identity, mut roots) = (identity()?, RootCertStore::empty());
    roots.add(identity.root.clone().into())?;
    let client = ClientConfig::builder_with_provider(crypto_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let client = ClientConnection::new(Arc::new(client), MEMBER_NAME.try_into()?)?;
    let server = ServerConnection::new(Arc::new(Credentials::new(&identity)?.for_https()))?;
    bulk_ms(|near: TcpStream, far| (StreamOwned::new(client, near), StreamOwned::new(server, far)))
}
