//! The saved tokens. Each is sent only to the URL, or the cluster, that it was saved for.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use levada_system::stored;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Logins {
    /// The URL that was saved last.
    current: Option<String>,
    by_url: BTreeMap<String, Login>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Login {
    pub token: String,
    /// The pin of the cluster's root certificate.
    pub pin: Option<String>,
    /// The URLs of the cluster's controllers, if it has a database. They stand in for a lost one.
    #[serde(default)]
    pub controllers: Vec<String>,
}

impl Logins {
    pub fn read() -> Result<Self> {
        let Ok(path) = path() else { return Ok(Self::default()) };
        Ok(stored::load(&path)?.unwrap_or_default())
    }

    pub fn current(&self) -> Option<&str> {
        self.current.as_deref()
    }

    pub fn get(&self, url: &str) -> Option<Login> {
        let url = url.trim_end_matches('/');
        self.by_url
            .get(url)
            .or(self.by_url.get(&url.replace("//localhost:", "//127.0.0.1:")))
            // A pin lets the token reach its own cluster alone, at whichever address.
            .or(self
                .by_url
                .get(self.current()?)
                .filter(|login| login.pin.is_some() && url.starts_with("https:")))
            .cloned()
    }

    /// Saves a login as the current one, and returns the file's path.
    pub fn save(url: &str, login: Login) -> Result<PathBuf> {
        let (path, url) = (path()?, url.trim_end_matches('/').to_owned());
        let mut logins = Self { current: Some(url.clone()), ..Self::read()? };
        logins.by_url.insert(url, login);
        Ok(stored::save(&path, &logins).map(|()| path)?)
    }

    /// Updates the controllers of each saved login with this token.
    pub fn set_controllers(token: &str, controllers: &[String]) -> Result<()> {
        let mut logins = Self::read()?;
        let own = logins.by_url.values_mut().filter(|login| login.token == token);
        let stale: Vec<_> = own.filter(|login| login.controllers != controllers).collect();
        if stale.is_empty() {
            return Ok(());
        }
        stale.into_iter().for_each(|login| login.controllers = controllers.to_vec());
        Ok(stored::save(&path()?, &logins)?)
    }

    /// Undoes a `save` of that URL, where `self` is what was saved before it. Later logins stay.
    pub fn give_back(mut self, url: &str) -> Result<()> {
        let mut logins = Self::read()?;
        logins.by_url.remove(url);
        logins.by_url.extend(self.by_url.remove_entry(url));
        if logins.current() == Some(url) {
            logins.current = self.current.filter(|before| logins.by_url.contains_key(before));
        }
        Ok(stored::save(&path()?, &logins)?)
    }
}

fn path() -> Result<PathBuf> {
    let config =
        std::env::var_os("XDG_CONFIG_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let config = config.or_else(|| Some(std::env::home_dir()?.join(".config")));
    Ok(config.context("there is no home folder to save the token in")?.join("levada/logins.json"))
}
