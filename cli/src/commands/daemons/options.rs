//! Reads and checks the options of either daemon.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use clap::{ArgMatches, FromArgMatches};
use levada_net::tls::OwnCertificate;
use serde::de::DeserializeOwned;

use crate::commands::Usage;

/// Reads the options in a `--config` file, and replaces those that are also given as flags.
pub fn merged<T>(config: Option<&Path>, flags: &ArgMatches) -> Result<T, Usage>
where
    T: Default + DeserializeOwned + FromArgMatches,
{
    let mut options: T = read_config(config)?;
    options.update_from_arg_matches(flags).map_err(|error| Usage(error.to_string()))?;
    Ok(options)
}

pub fn own_certificate(
    chain: Option<PathBuf>,
    key: Option<PathBuf>,
) -> Result<Option<OwnCertificate>, Usage> {
    if chain.is_none() && key.is_none() {
        return Ok(None);
    }
    Ok(Some(OwnCertificate { chain: required("tls-cert", chain)?, key: required("tls-key", key)? }))
}

pub fn read_config<T: Default + DeserializeOwned>(path: Option<&Path>) -> Result<T, Usage> {
    let Some(path) = path else { return Ok(T::default()) };
    let text = std::fs::read_to_string(path)
        .map_err(|error| Usage(format!("cannot read {}: {error}", path.display())))?;
    toml::from_str(&text).map_err(|error| {
        // The error quotes a line, and the database's may have a password.
        let shown = error.to_string();
        let lines: Vec<_> = shown.lines().filter(|line| !line.contains("postgres")).collect();
        Usage(format!("{}: {}", path.display(), lines.join("\n").trim_end()))
    })
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T, Usage> {
    value.ok_or_else(|| {
        Usage(format!("give --{name}, or `{}` in a --config file", name.replace('-', "_")))
    })
}

pub fn listen(text: Option<String>) -> Result<SocketAddr, Usage> {
    let resolve = |text: &str| text.to_socket_addrs().ok()?.next();
    required("listen", parse("listen", text, "an address such as 10.0.0.1:7400", resolve)?)
}

/// Parses the text of option `name`, if it is given. `what` tells the user what it must be.
pub fn parse<T>(
    name: &str,
    text: Option<String>,
    what: &str,
    read: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, Usage> {
    text.map(|text| {
        read(&text).ok_or_else(|| Usage(format!("--{name} must be {what}, not `{text}`")))
    })
    .transpose()
}
