//! The cluster's certificate authority.

use std::net::IpAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use levada_net::tls::{MEMBER_NAME, Pin, VALID_FROM};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    PublicKeyData, SignatureAlgorithm,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Authority {
    #[serde(with = "hex")]
    pub root: Vec<u8>,
    pub root_pem: String,
    key_pem: String,
    /// The controller's own private key. It outlives restarts, so that agents notice a restart at
    /// once.
    pub controller_key_pem: String,
}

impl Authority {
    pub fn generate() -> Result<Self, rcgen::Error> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let root = root_params().self_signed(&key)?;
        Ok(Self {
            root: root.der().to_vec(),
            root_pem: root.pem(),
            key_pem: key.serialize_pem(),
            controller_key_pem: KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?
                .serialize_pem(),
        })
    }

    pub fn pin(&self) -> Pin {
        Pin::of(&self.root)
    }

    /// Issues a certificate for a member's P-256 key. It names the address for curl and Prometheus.
    pub fn issue(
        &self,
        name: &str,
        address: IpAddr,
        public_key: &[u8],
        lifetime: Duration,
    ) -> Result<Vec<u8>, rcgen::Error> {
        let mut params =
            CertificateParams::new([name.into(), MEMBER_NAME.into(), address.to_string()])?;
        params.distinguished_name.push(DnType::CommonName, name);
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        params.not_before = (UNIX_EPOCH + VALID_FROM).into();
        params.not_after = (SystemTime::now() + lifetime).into();
        let issuer = Issuer::new(root_params(), KeyPair::from_pem(&self.key_pem)?);
        Ok(params.signed_by(&PublicKey(public_key), &issuer)?.der().to_vec())
    }
}

/// Returns the root certificate's parameters. Stored roots were made from these, so the name in
/// them cannot change.
fn root_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Levada cluster");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
    params
}

struct PublicKey<'a>(&'a [u8]);

impl PublicKeyData for PublicKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}
