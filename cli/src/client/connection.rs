//! Which cluster a command talks to, with which token, and how it knows that cluster.

use anyhow::Result;
use levada_net::tls::Pin;
use levada_net::token::pin_of;
use reqwest::Url;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::{Client, Login, Logins};
use crate::commands::Usage;

pub const DEFAULT_URL: &str = "http://127.0.0.1:7400";

#[derive(clap::Args)]
pub struct ConnectionArguments {
    /// The controller or any agent [default: the saved one, else http://127.0.0.1:7400]
    #[arg(long, env = "LEVADA_URL")]
    url: Option<String>,
}

impl ConnectionArguments {
    pub fn given_url(&self) -> Option<&str> {
        self.url.as_deref().filter(|url| !url.is_empty())
    }

    /// Returns true if the user has named a cluster, and false if the default address is a guess.
    pub fn names_a_cluster(&self) -> bool {
        self.given_url().is_some()
            || token_from_env().is_some()
            || Logins::read().is_ok_and(|logins| logins.current().is_some())
    }

    pub fn client(self) -> Result<Client> {
        let (url, token) = (self.given_url(), token_from_env());
        // With both a URL and a token given, an unreadable file of logins is no error.
        let logins = Logins::read()
            .or_else(|error| url.and(token.as_ref()).map(|_| Logins::default()).ok_or(error))?;
        let is_named = url.is_some();
        let url = url.or(logins.current()).unwrap_or(DEFAULT_URL);
        let saved = logins.get(url).unwrap_or_default();
        let pin = pin_from_env()?.or(token.as_deref().and_then(pin_of));
        Client::new(
            url,
            Login {
                pin: pin.map(|pin| pin.to_string()).or(saved.pin),
                token: token.unwrap_or(saved.token),
                // Whoever names a daemon wants to hear from that one.
                controllers: if is_named { Vec::new() } else { saved.controllers },
            },
        )
    }
}

pub fn web_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()))
}

pub fn token_from_env() -> Option<String> {
    let token = std::env::var("LEVADA_TOKEN").ok()?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// Reads the pin of the root certificate in `LEVADA_CA`. A token that the operator chose needs
/// that, since it holds no pin of its own.
pub fn pin_from_env() -> Result<Option<Pin>, Usage> {
    let Some(path) = std::env::var_os("LEVADA_CA").filter(|path| !path.is_empty()) else {
        return Ok(None);
    };
    let root = CertificateDer::from_pem_file(&path);
    root.map(|root| Some(Pin::of(&root)))
        .map_err(|error| Usage(format!("cannot read LEVADA_CA, {}: {error}", path.display())))
}
