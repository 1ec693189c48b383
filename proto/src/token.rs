//! Tokens. Those that the controller makes also say how to know the cluster: `lv1.SECRET.PIN`,
//! and for joining `.ADDRESS` after that.

use std::net::SocketAddr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::tls::Pin;

const PREFIX: &str = "lv1";

/// All that the cluster keeps of a token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    hash: [u8; 32],
    pub role: Role,
    /// The only one that it may start, or signal.
    pub workflow: Option<String>,
    pub expires_at: Option<SystemTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Admin,
    Invoke,
    Read,
    Join,
    Signal,
    Hook,
}

impl Token {
    pub fn new(text: &str, role: Role) -> Self {
        Self { hash: Sha256::digest(text).into(), role, workflow: None, expires_at: None }
    }

    pub fn id(&self) -> String {
        hex::encode(&self.hash[..6])
    }

    pub fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|end| end <= SystemTime::now())
    }

    pub fn find<'a>(tokens: &'a [Self], text: &str) -> Option<&'a Self> {
        let hash = Sha256::digest(text);
        tokens
            .iter()
            .find(|token| token.hash.ct_eq(&hash).into())
            .filter(|token| !token.has_expired())
    }
}

pub fn random_hex(bytes: usize) -> String {
    let mut random = vec![0; bytes];
    getrandom::fill(&mut random).expect("Linux always has random bytes");
    hex::encode(random)
}

pub fn mint(pin: Pin, controller: Option<SocketAddr>) -> String {
    let address = controller.map(|address| format!(".{}", hex::encode(address.to_string())));
    format!("{PREFIX}.{}.{pin}{}", random_hex(24), address.unwrap_or_default())
}

pub fn pin_of(token: &str) -> Option<Pin> {
    token.strip_prefix(PREFIX)?.split('.').nth(2)?.parse().ok()
}

pub fn controller_of(token: &str) -> Option<SocketAddr> {
    String::from_utf8(hex::decode(token.split('.').nth(3)?).ok()?).ok()?.parse().ok()
}
