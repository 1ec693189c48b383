//! Secrets: kept sealed, and opened only for an agent that asks for one.

use std::io;
use std::path::Path;
use std::time::SystemTime;

use levada_proto::cluster::Secret;
use levada_proto::{Sealer, stored, token};

use crate::ledger::State;
use crate::{Controller, Error};

const MAX_SECRETS: usize = 1000;
const MAX_SECRET_BYTES: usize = 64 << 10;

/// The key has a file of its own, so that a copy of the state gives no secret away.
pub(crate) fn sealer(data_dir: Option<&Path>, state: &State) -> io::Result<Sealer> {
    let new_key = token::random_hex(32);
    let Some(path) = data_dir.map(|dir| dir.join("secrets-key.json")) else {
        return Ok(Sealer::new(new_key.as_bytes()));
    };
    let key = match stored::load(&path)? {
        Some(key) => key,
        None => stored::save(&path, &new_key).map(|()| new_key)?,
    };
    let sealer = Sealer::new(key.as_bytes());
    for name in state
        .sealed
        .iter()
        .filter(|(name, sealed)| sealer.open(name, sealed).is_none())
        .map(|s| s.0)
    {
        tracing::error!(
            "{} does not open the secret {name}; restore that file, or set it again",
            path.display()
        );
    }
    Ok(sealer)
}

impl Controller {
    pub async fn set_secret(&self, name: &str, value: &[u8]) -> Result<(), Error> {
        levada_workflow::check_secret(name).map_err(Error::Invalid)?;
        let fits =
            |text: &&str| (1..=MAX_SECRET_BYTES).contains(&text.len()) && !text.contains('\0');
        let rule = format!(
            "a secret is 1 byte to {} KiB of UTF-8 with no zero byte",
            MAX_SECRET_BYTES >> 10
        );
        let sealed = self
            .sealer
            .seal(name, str::from_utf8(value).ok().filter(fits).ok_or(Error::Invalid(rule))?);
        let set = |state: &mut State| {
            let secret = Secret { revision: state.cluster.revision, set_at: SystemTime::now() };
            state.cluster.secrets.insert(name.to_owned(), secret);
            state.sealed.insert(name.to_owned(), sealed);
            let too_many = || Error::Conflict(format!("a cluster may have {MAX_SECRETS} secrets"));
            (state.sealed.len() <= MAX_SECRETS).then_some(()).ok_or_else(too_many)
        };
        self.publish(set).await
    }

    pub(crate) async fn delete_secret(&self, name: &str) -> Result<(), Error> {
        let delete = |state: &mut State| {
            state.cluster.secrets.remove(name);
            state.sealed.remove(name).map(drop).ok_or_else(|| Error::UnknownSecret(name.to_owned()))
        };
        self.publish(delete).await
    }

    /// With its revision.
    pub(crate) async fn open_secret(&self, name: &str) -> Option<(u64, String)> {
        let open = |State { cluster, sealed, .. }: &State| {
            Some((cluster.secrets.get(name)?.revision, self.sealer.open(name, sealed.get(name)?)?))
        };
        self.ledger.read(open).await
    }
}
