//! The saved tokens. Each is sent only to the URL that it was saved for.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct Logins {
    format: u32,
    /// The URL that was saved last.
    current: Option<String>,
    tokens: BTreeMap<String, String>,
}

impl Logins {
    pub fn read() -> Result<Self> {
        let Ok(path) = path() else { return Ok(Self::default()) };
        let read = || -> Result<Self> {
            let logins: Self = match std::fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
                text => serde_json::from_slice(&text?)?,
            };
            ensure!(logins.format <= FORMAT, "a newer Levada wrote it");
            Ok(logins)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn current(&self) -> Option<String> {
        self.current.clone()
    }

    pub fn token_for(&self, url: &str) -> Option<String> {
        self.tokens.get(url.trim_end_matches('/')).cloned()
    }

    /// Returns the file's path.
    pub fn save(url: &str, token: &str) -> Result<PathBuf> {
        let (path, url) = (path()?, url.trim_end_matches('/').to_owned());
        let mut logins = Self { format: FORMAT, current: Some(url.clone()), ..Self::read()? };
        logins.tokens.insert(url, token.to_owned());
        let write = || -> Result<()> {
            let dir = path.parent().context("it has no folder")?;
            std::fs::create_dir_all(dir)?;
            // Readable by its owner alone.
            let mut file = tempfile::NamedTempFile::new_in(dir)?;
            file.write_all(&serde_json::to_vec_pretty(&logins)?)?;
            Ok(file.persist(&path).map(drop)?)
        };
        write().with_context(|| format!("cannot save the token in {}", path.display()))?;
        Ok(path)
    }
}

fn path() -> Result<PathBuf> {
    let config =
        std::env::var_os("XDG_CONFIG_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let config = config.or_else(|| Some(std::env::home_dir()?.join(".config")));
    Ok(config.context("there is no home folder to save the token in")?.join("levada/logins.json"))
}
