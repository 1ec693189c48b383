//! Who is who: a member's certificate, and how others check it.

mod own;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use levada_proto::control::Identity;
use own::Own;
pub use own::OwnCertificate;
use parking_lot::RwLock;
use rustls::client::ResolvesClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::time_provider::TimeProvider;
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, ServerConfig, SignatureScheme,
};
use sha2::{Digest, Sha256};

use levada_proto::NodeId;

pub const CONTROLLER_NAME: &str = "controller.levada";

/// The name that every member's certificate has.
pub const MEMBER_NAME: &str = "member.levada";

/// The ALPN name that a client offers if it will check the certificate against the cluster's pin.
const PINNED: &[u8] = b"levada-pin";

/// The time since 1970 from which all certificates are valid, so that a slow clock cannot make one
/// too new.
pub const VALID_FROM: Duration = Duration::from_secs(1_600_000_000);

/// Returns the name in a node's certificate.
pub fn node_name(node: NodeId) -> String {
    format!("node-{}.levada", node.0)
}

#[allow(deprecated, reason = "only because ring has no post-quantum algorithms")]
pub fn crypto_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// An identity in use. Its certificate can be renewed while its listeners run.
#[derive(Debug)]
pub struct Credentials {
    root: CertificateDer<'static>,
    current: RwLock<Arc<CertifiedKey>>,
    own: RwLock<Option<Own>>,
    /// A secret derived from the key: the same after a restart, and known to nobody else.
    pub(crate) secret: [u8; 32],
}

/// Whose connections a listener takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Admit {
    Members,
    /// Members, and also those with no certificate or an expired one, who come to join or to renew.
    Applicants,
}

impl Credentials {
    pub fn new(Identity { root, certificate, key }: &Identity) -> Result<Arc<Self>, Error> {
        let root = CertificateDer::from(root.clone());
        // The root comes too, for clients that know only its pin.
        let chain = vec![certificate.clone().into(), root.clone()];
        let der = PrivateKeyDer::try_from(key.clone()).map_err(|why| Error::General(why.into()))?;
        let current =
            RwLock::new(Arc::new(CertifiedKey::from_der(chain, der, &crypto_provider())?));
        Ok(Arc::new(Self {
            root,
            current,
            own: RwLock::default(),
            secret: Sha256::digest(key).into(),
        }))
    }

    pub fn renew(&self, certificate: Vec<u8>) {
        let mut current = self.current.write();
        let chain = vec![certificate.into(), self.root.clone()];
        *current = Arc::new(CertifiedKey::new(chain, current.key.clone()));
    }

    pub fn for_https(self: &Arc<Self>) -> ServerConfig {
        ServerConfig::builder_with_provider(crypto_provider().into())
            .with_safe_default_protocol_versions()
            .expect("ring has suites for them")
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(ForHttps(self.clone())))
    }

    pub(crate) fn for_quic(
        self: &Arc<Self>,
        admit: Admit,
    ) -> Result<(ServerConfig, ClientConfig), Error> {
        let provider = Arc::new(crypto_provider());
        let roots = Arc::new(roots(&self.root)?);
        let mut clients =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        if admit == Admit::Applicants {
            clients = clients.allow_unauthenticated();
        }
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(clients.build().map_err(|e| Error::General(e.to_string()))?)
            .with_cert_resolver(self.clone());
        if admit == Admit::Applicants {
            server.time_provider = Arc::new(LongAgo);
        }
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_cert_resolver(self.clone());
        // A resumed session would skip the check of the certificate.
        client.resumption = rustls::client::Resumption::disabled();
        server.send_tls13_tickets = 0;
        Ok((server, client))
    }
}

impl ResolvesServerCert for Credentials {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.read().clone())
    }
}

#[derive(Debug)]
struct ForHttps(Arc<Credentials>);

impl ResolvesServerCert for ForHttps {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let own = self.0.own.read().as_ref().and_then(|own| own.for_client(&hello));
        own.or_else(|| Some(self.0.current.read().clone()))
    }
}

impl ResolvesClientCert for Credentials {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.current.read().clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// A clock that stands at a time at which every certificate was valid.
#[derive(Debug)]
struct LongAgo;

impl TimeProvider for LongAgo {
    fn current_time(&self) -> Option<UnixTime> {
        Some(UnixTime::since_unix_epoch(VALID_FROM))
    }
}

/// The fingerprint of a cluster's root certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pin([u8; 16]);

impl Pin {
    pub fn of(root: &[u8]) -> Self {
        Self(*Sha256::digest(root).first_chunk().expect("a digest is longer"))
    }

    /// Returns a config that trusts only the holder of `name` in this cluster, at whatever address.
    pub fn client_config(self, name: &'static str) -> ClientConfig {
        let mut config = ClientConfig::builder_with_provider(crypto_provider().into())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("ring has suites for it")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Pinned { pin: self, name }))
            .with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".to_vec(), PINNED.to_vec()];
        config
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for Pin {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

#[derive(Debug)]
struct Pinned {
    pin: Pin,
    name: &'static str,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let root = chain.iter().find(|root| Pin::of(root) == self.pin);
        let roots = roots(root.ok_or(Error::General("it belongs to another cluster".into()))?)?;
        let (parsed, algorithms) = (
            ParsedCertificate::try_from(certificate)?,
            crypto_provider().signature_verification_algorithms,
        );
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &roots,
            &[],
            now,
            algorithms.all,
        )?;
        check_name(certificate, self.name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = crypto_provider().signature_verification_algorithms;
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto_provider().signature_verification_algorithms.supported_schemes()
    }
}

pub(crate) fn check_name(certificate: &CertificateDer<'_>, name: &str) -> Result<(), Error> {
    let name = ServerName::try_from(name).map_err(|error| Error::General(error.to_string()))?;
    rustls::client::verify_server_name(&ParsedCertificate::try_from(certificate)?, &name)
}

fn roots(root: &CertificateDer<'_>) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add(root.clone()).map(|()| roots)
}
