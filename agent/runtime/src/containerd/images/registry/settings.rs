//! Reads containerd's `hosts.toml`, which names a registry's mirrors and certificates.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::Context;
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName};
use serde::Deserialize;
use toml::{Table, Value};

/// The host that serves `docker.io`.
pub(super) const DOCKER_HUB: &str = "registry-1.docker.io";

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Capability {
    Pull,
    /// It is trusted to say which digest a tag has.
    Resolve,
    #[serde(other)]
    Other,
}

/// The settings of one host.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Settings {
    pub capabilities: Option<Vec<Capability>>,
    pub skip_verify: bool,
    override_path: bool,
    ca: Option<Value>,
    client: Option<Value>,
    header: Table,
    /// The folder at which relative paths start.
    #[serde(skip)]
    dir: PathBuf,
}

#[derive(Default, Deserialize)]
struct File {
    server: Option<String>,
    /// The mirrors, in order.
    #[serde(default)]
    host: Table,
    #[serde(flatten)]
    own: Settings,
}

/// Returns the URL of the API of each host that may serve a registry, in the order in which to try
/// them. Blocks.
pub(super) fn read(hosts_dir: &Path, registry: &str) -> anyhow::Result<Vec<(Url, Settings)>> {
    let spelt = registry.rsplit_once(':').map(|(host, port)| format!("{host}_{port}_"));
    let names = spelt.iter().map(String::as_str).chain([registry, "_default"]);
    let dir = names.map(|name| hosts_dir.join(name)).find(|dir| dir.is_dir());
    let dir = dir.unwrap_or_else(|| hosts_dir.join(registry));
    let path = dir.join("hosts.toml");
    let parse = || {
        let file = match path.exists() {
            true => toml::from_str(&fs::read_to_string(&path)?)?,
            false => File { own: Settings::from_file_names(&dir), ..File::default() },
        };
        let mirrors =
            file.host.into_iter().map(|(name, settings)| Ok((name, settings.try_into()?)));
        let own = (file.server.unwrap_or_else(|| registry.into()), file.own);
        let finish = |host: anyhow::Result<(String, Settings)>| {
            let (name, settings) = host?;
            Ok((api_of(&name, settings.override_path)?, Settings { dir: dir.clone(), ..settings }))
        };
        mirrors.chain([Ok(own)]).map(finish).collect::<anyhow::Result<_>>()
    };
    parse().with_context(|| format!("reading {}", path.display()))
}

/// Returns the URL of a host's API. Without a scheme, only loopback goes without TLS.
fn api_of(host: &str, is_whole: bool) -> anyhow::Result<Url> {
    let parse = |text: &str| Url::parse(text).with_context(|| format!("the host `{host}`"));
    let mut url =
        parse(&if host.contains("://") { host.into() } else { format!("http://{host}") })?;
    let name = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    if name == "docker.io" {
        url = parse(&format!("https://{DOCKER_HUB}"))?;
    } else if !host.contains("://") && !is_loopback {
        url = parse(&format!("https://{host}"))?;
    }
    let path = url.path().trim_end_matches('/').to_owned();
    if !is_whole && !path.ends_with("/v2") {
        url.set_path(&format!("{path}/v2"));
    }
    Ok(url)
}

impl Settings {
    /// Goes by Docker's way: `*.crt` are authorities, and `*.cert` with `*.key` is the client's own.
    fn from_file_names(dir: &Path) -> Self {
        let ending_in = |end: &str| {
            let entries = fs::read_dir(dir).into_iter().flatten().flatten();
            let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
            Vec::from_iter(names.filter(|name| name.ends_with(end)))
        };
        let pair = |name: String| vec![vec![name.clone(), name.replace(".cert", ".key")]].into();
        let client = ending_in(".cert").into_iter().min().map(pair);
        Self { ca: Some(ending_in(".crt").into()), client, ..Self::default() }
    }

    pub fn authorities(&self) -> Vec<PathBuf> {
        self.ca.iter().flat_map(texts).map(|path| self.dir.join(path)).collect()
    }

    /// Returns the files that together hold the client's first certificate and its key.
    pub fn identity(&self) -> Vec<PathBuf> {
        let first = self
            .client
            .iter()
            .flat_map(|all| all.as_array().map_or(Some(all), |list| list.first()));
        first
            .flat_map(texts)
            .filter(|path| !path.is_empty())
            .map(|path| self.dir.join(path))
            .collect()
    }

    pub fn headers(&self) -> anyhow::Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        for (name, values) in &self.header {
            for value in texts(values) {
                headers.append(name.parse::<HeaderName>()?, value.parse()?);
            }
        }
        Ok(headers)
    }
}

/// Returns a setting that is one text or a list of them.
fn texts(value: &Value) -> Vec<&str> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    items.iter().filter_map(Value::as_str).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_goes_without_tls() {
        let scheme = |registry| api_of(registry, false).unwrap().scheme().to_owned();
        for registry in ["localhost", "localhost:5000", "127.0.0.2:5000", "[::1]:5000"] {
            assert_eq!(scheme(registry), "http", "{registry}");
        }
        for registry in ["docker.io", "localhost.example", "127.0.0.1.example:80", "192.0.2.1"] {
            assert_eq!(scheme(registry), "https", "{registry}");
        }
    }

    #[test]
    fn mirrors_come_in_their_order_and_before_the_server() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("example.com_5000_");
        fs::create_dir(&dir).unwrap();
        let text = "\u{feff}ca = 'own.crt'\r\n[host.'http://z.example']\r\ncapabilities = ['pull', 'push']\r\n\
            [host.'https://a.example/api']\r\noverride_path = true\r\nclient = [['c.cert', '/k.key']]";
        fs::write(dir.join("hosts.toml"), text).unwrap();
        let hosts = read(root.path(), "example.com:5000").unwrap();
        assert_eq!(
            Vec::from_iter(hosts.iter().map(|(url, _)| url.as_str())),
            ["http://z.example/v2", "https://a.example/api", "https://example.com:5000/v2"]
        );
        assert_eq!(hosts[1].1.identity(), [dir.join("c.cert"), "/k.key".into()]);
        assert_eq!(hosts[2].1.authorities(), [dir.join("own.crt")]);

        fs::write(dir.join("hosts.toml"), "server = 5").unwrap();
        let error = format!("{:#}", read(root.path(), "example.com:5000").err().unwrap());
        assert!(error.contains("hosts.toml") && error.contains("line 1"), "{error}");
    }
}
