//! What the cluster keeps of a token, and what the token may do.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// All that the cluster keeps of a token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    hash: [u8; 32],
    pub role: Role,
    /// The only workflow that the token may start or signal, if it is limited to one.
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
