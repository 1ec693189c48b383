//! Reads a database's URL. No message here repeats the URL, as it may hold a password.

use std::net::IpAddr;
use std::time::Duration;

use levada_proto::control::DatabaseAddress;
use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::tls::{self, Check};

const DEFAULT_PORT: u16 = 5432;
/// How long a server may leave packets unanswered before its connection counts as broken.
const SILENCE: Duration = Duration::from_secs(5);
/// The value of `sslrootcert` that stands for the host's own authorities.
const SYSTEM: &str = "system";

pub(crate) struct Settings {
    pub servers: Vec<Server>,
    pub tls: MakeRustlsConnect,
    pub cluster: Option<String>,
    /// True if a server on another machine is not made to prove who it is.
    pub is_unverified: bool,
}

pub(crate) struct Server {
    /// Its host and port.
    pub name: String,
    pub config: Config,
}

/// Checks a URL, and reads the certificates that it names. An error is a sentence.
pub fn address_of(url: &str) -> Result<DatabaseAddress, String> {
    let url = url.trim().to_owned();
    let read = |path: String| {
        std::fs::read_to_string(&path).map_err(|why| format!("cannot read {path}: {why}"))
    };
    let root_certificates = split(&url).root.filter(|it| it != SYSTEM).map(read).transpose()?;
    let address = DatabaseAddress { url, root_certificates, cluster: None };
    Settings::new(&address).map(|_| address)
}

impl Settings {
    pub fn new(address: &DatabaseAddress) -> Result<Self, String> {
        let url = &address.url;
        if !["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme)) {
            return Err("write it like postgres://USER:PASSWORD@HOST1,HOST2/DATABASE".into());
        }
        // Part of the password would be taken for a host, and so be logged.
        let before_host = url.rsplit_once('@').map_or("", |(before, _)| before);
        if before_host.contains('@') || before_host.contains("password=") {
            return Err("write an @ in the user or the password as %40".into());
        }
        let Parts { rest, mode, root } = split(url);
        let given: Config = rest.parse().map_err(|why| crate::connection::describe(&why))?;
        let has_root = root.is_some();
        let (mode, check) = match mode.as_deref() {
            Some("disable") => (SslMode::Disable, Check::Nothing),
            None if has_root => (SslMode::Require, Check::Name),
            None | Some("allow" | "prefer") => (SslMode::Prefer, Check::Nothing),
            Some("require") if !has_root => (SslMode::Require, Check::Nothing),
            Some("require" | "verify-ca") => (SslMode::Require, Check::Authority),
            Some("verify-full") => (SslMode::Require, Check::Name),
            Some(_) => {
                return Err(
                    "sslmode must be disable, prefer, require, verify-ca or verify-full".into()
                );
            }
        };
        if given.get_user().is_none() || given.get_hosts().is_empty() {
            return Err("it must name a user and a host".into());
        }
        let hosts = given.get_hosts().iter().enumerate();
        let servers = hosts.map(|(index, host)| server(&given, index, host, mode)).collect();
        Ok(Self {
            servers,
            tls: tls::connector(check, address.root_certificates.as_deref())?,
            cluster: address.cluster.clone(),
            is_unverified: check == Check::Nothing && !given.get_hosts().iter().all(is_local),
        })
    }
}

fn is_local(host: &Host) -> bool {
    let Host::Tcp(name) = host else { return true };
    name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Returns the settings for one of the URL's hosts.
fn server(given: &Config, index: usize, host: &Host, mode: SslMode) -> Server {
    let ports = given.get_ports();
    let port = ports.get(index).or(ports.first()).copied().unwrap_or(DEFAULT_PORT);
    let mut config = Config::new();
    let host = match host {
        Host::Tcp(name) => name.clone(),
        Host::Unix(folder) => folder.display().to_string(),
    };
    config.host(&host).port(port).ssl_mode(mode).channel_binding(given.get_channel_binding());
    config.application_name(given.get_application_name().unwrap_or("levada"));
    config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    config.tcp_user_timeout(SILENCE).keepalives_idle(SILENCE).keepalives_interval(SILENCE / 5);
    given.get_hostaddrs().get(index).map(|address| config.hostaddr(*address));
    given.get_user().map(|user| config.user(user));
    given.get_password().map(|password| config.password(password));
    given.get_dbname().map(|name| config.dbname(name));
    given.get_options().map(|options| config.options(options));
    Server { name: format!("{host}:{port}"), config }
}

/// A URL, with the parameters taken out that `tokio-postgres` does not know.
struct Parts {
    rest: String,
    mode: Option<String>,
    root: Option<String>,
}

fn split(url: &str) -> Parts {
    let hosts = url.find('@').unwrap_or(0);
    let (start, query) = url.split_at(url[hosts..].find('?').map_or(url.len(), |at| hosts + at));
    let (mut mode, mut root, mut others) = (None, None, Vec::new());
    for parameter in query.trim_start_matches('?').split('&') {
        let decode = |text| Some(percent_decode_str(text).decode_utf8_lossy().into_owned());
        match parameter.split_once('=') {
            Some(("sslmode", value)) => mode = decode(value),
            Some(("sslrootcert", value)) => root = decode(value),
            _ => others.push(parameter),
        }
    }
    Parts { rest: format!("{start}?{}", others.join("&")), mode, root }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(url: &str) -> Result<Settings, String> {
        Settings::new(&address_of(url)?)
    }

    #[test]
    fn each_host_gets_its_own_port_and_the_same_login() {
        let url = "postgresql://me:s3?cr%40t@one,two:6000/runs?sslmode=require\r\n";
        let Settings { servers, is_unverified, .. } = read(url).unwrap();
        assert_eq!(Vec::from_iter(servers.iter().map(|it| &it.name)), ["one:5432", "two:6000"]);
        for Server { config, .. } in servers {
            assert_eq!(config.get_password(), Some(&b"s3?cr@t"[..]));
            assert_eq!(
                (config.get_dbname(), config.get_ssl_mode()),
                (Some("runs"), SslMode::Require)
            );
        }
        assert!(is_unverified && !read("postgres://me@127.0.0.1").unwrap().is_unverified);
    }

    #[test]
    fn a_bad_url_is_explained_without_its_password() {
        for (url, cause) in [
            ("mysql://me:s3cret@one", "write it like"),
            ("postgres://me:a@s3cret@one", "%40"),
            ("postgres://one?user=me&password=a@s3cret", "%40"),
            ("postgres://me:s3cret@one:port", "port"),
            ("postgres://me:s3cret@one?colour=red", "colour"),
            ("postgres://me:s3cret@one?sslmode=yes", "sslmode must be"),
            ("postgres://me:s3cret@one?sslrootcert=/no/such%20file", "cannot read /no/such file"),
            ("postgres://me:s3cret@one?sslrootcert=/dev/null", "no certificate"),
            ("postgres://one?password=s3cret", "a user"),
        ] {
            let message = read(url).err().unwrap();
            assert!(message.contains(cause) && !message.contains("s3cret"), "{message}");
        }
    }
}
