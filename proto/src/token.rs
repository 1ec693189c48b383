//! What the cluster keeps of a token, and what the token may do.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{Pattern, audit};

/// All that the cluster keeps of a token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    hash: [u8; 32],
    pub role: Role,
    /// What people call it.
    #[serde(default)]
    pub name: Option<String>,
    /// The workflows that it is limited to.
    pub workflow: Option<Pattern>,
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
    Deploy,
    Metrics,
    Controller,
}

impl Token {
    pub fn new(text: &str, role: Role) -> Self {
        Self {
            hash: Sha256::digest(text).into(),
            role,
            name: None,
            workflow: None,
            expires_at: None,
        }
    }

    pub fn id(&self) -> String {
        hex::encode(&self.hash[..6])
    }

    /// Returns true if the workflow is within the token's pattern, or the token has none.
    pub fn reaches(&self, workflow: &str) -> bool {
        self.workflow.as_ref().is_none_or(|own| own.matches(workflow))
    }

    /// Returns true if the token reaches all of those workflows. `None` stands for every workflow.
    pub fn reaches_all(&self, workflows: Option<&Pattern>) -> bool {
        self.workflow.as_ref().is_none_or(|own| workflows.is_some_and(|them| own.covers(them)))
    }

    /// Makes the audit log's entry for a change that this token has just made.
    pub fn entry(
        &self,
        action: &str,
        target: impl ToString,
        workflow: Option<&str>,
    ) -> audit::Entry {
        audit::Entry {
            at: SystemTime::now(),
            token_id: self.id(),
            token_name: self.name.clone(),
            action: action.to_owned(),
            target: target.to_string(),
            workflow: workflow.map(str::to_owned),
        }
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
