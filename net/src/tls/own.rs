//! The operator's own certificate, for clients that do not know the cluster's root.

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::ClientHello;
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

use super::{Credentials, PINNED, check_name, crypto_provider};
use levada_system::{blocking, stored};

const RELOAD_INTERVAL: Duration = Duration::from_secs(5);

/// The paths of the PEM files of the operator's certificate.
#[derive(Clone, Serialize, Deserialize)]
pub struct OwnCertificate {
    pub chain: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug)]
pub(super) struct Own {
    certified: Arc<CertifiedKey>,
    /// The address that stands for the server's name when a client gives none.
    address: IpAddr,
}

impl Own {
    /// Returns the operator's certificate, or None if the client should get the cluster's.
    pub fn for_client(&self, hello: &ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let is_pinned =
            hello.alpn().is_some_and(|mut offered| offered.any(|protocol| protocol == PINNED));
        let name = hello.server_name().map_or_else(|| self.address.to_string(), str::to_owned);
        (!is_pinned && check_name(self.certified.cert.first()?, &name).is_ok())
            .then(|| self.certified.clone())
    }
}

impl Credentials {
    /// Serves the operator's certificate over HTTPS for the names that it holds, and reloads its
    /// files as they are renewed.
    pub fn serve_operator_certificate(
        self: &Arc<Self>,
        files: Option<OwnCertificate>,
        address: IpAddr,
    ) -> io::Result<()> {
        let Some(files) = files else { return Ok(()) };
        let credentials = self.clone();
        let load = move || {
            files
                .read()
                .map(|certified| *credentials.own.write() = Some(Own { certified, address }))
        };
        load()?;
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(RELOAD_INTERVAL).await;
                if let Err(error) = blocking(load.clone()).await {
                    tracing::warn!("{error}; the last good certificate stays in use");
                }
            }
        });
        Ok(())
    }
}

impl OwnCertificate {
    fn read(&self) -> io::Result<Arc<CertifiedKey>> {
        let chain = CertificateDer::pem_file_iter(&self.chain).and_then(Iterator::collect);
        let chain = chain.map_err(io::Error::other).map_err(stored::at("read", &self.chain))?;
        let key = PrivateKeyDer::from_pem_file(&self.key)
            .map_err(io::Error::other)
            .map_err(stored::at("read", &self.key))?;
        CertifiedKey::from_der(chain, key, &crypto_provider()).map(Arc::new).map_err(|error| {
            let (chain, key) = (self.chain.display(), self.key.display());
            io::Error::other(format!("{chain} is not a certificate for the key in {key}: {error}"))
        })
    }
}
