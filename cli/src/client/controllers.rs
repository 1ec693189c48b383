//! Finds a controller that answers, among those that a saved login knows.

use std::time::Duration;

use futures_util::future::select_ok;
use reqwest::Url;

use super::connection::web_url;

/// The start that the saved URL has on the others.
const HEAD_START: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(5);

/// Returns the first URL that answers, or `saved` if none does. It sends no token.
pub async fn first_to_answer(http: &reqwest::Client, saved: &Url, others: &[String]) -> Url {
    let others = others.iter().filter_map(|url| web_url(url));
    let others: Vec<Url> = others.filter(|url| url != saved && may_get_token(url, saved)).collect();
    if others.is_empty() {
        return saved.clone();
    }
    let probe = async |url: &Url| {
        if url != saved {
            tokio::time::sleep(HEAD_START).await;
        }
        let health = url.join("healthz").map_err(drop)?;
        http.get(health).timeout(PATIENCE).send().await.map(|_| url.clone()).map_err(drop)
    };
    let probes: Vec<_> = others.iter().chain([saved]).map(|url| Box::pin(probe(url))).collect();
    select_ok(probes).await.map_or_else(|()| saved.clone(), |(url, _)| url)
}

/// A token goes unencrypted only from one place on this machine to another.
pub fn may_get_token(url: &Url, first: &Url) -> bool {
    let is_local = |url: &Url| {
        url.socket_addrs(|| None).is_ok_and(|all| all.iter().all(|a| a.ip().is_loopback()))
    };
    url.scheme() == "https" || is_local(url) && is_local(first)
}
