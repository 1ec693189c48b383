//! The text of a token that the controller makes. It also says how to recognise the cluster:
//! `lv1.SECRET.PIN`, and for joining an `.ADDRESS` after that for each controller.

use std::net::SocketAddr;

use levada_system::random_hex;

use crate::tls::Pin;

const PREFIX: &str = "lv1";

/// Makes a new token. One for joining also has the controllers' addresses.
pub fn mint(pin: Pin, controllers: &[SocketAddr]) -> String {
    let addresses = controllers.iter().map(|it| format!(".{}", hex::encode(it.to_string())));
    format!("{PREFIX}.{}.{pin}{}", random_hex(24), addresses.collect::<String>())
}

pub fn pin_of(token: &str) -> Option<Pin> {
    token.strip_prefix(PREFIX)?.split('.').nth(2)?.parse().ok()
}

/// Returns the addresses in a token for joining, of which there is at least one.
pub fn controllers_of(token: &str) -> Option<Vec<SocketAddr>> {
    let read = |part| String::from_utf8(hex::decode(part).ok()?).ok()?.parse().ok();
    let addresses: Vec<_> = token.split('.').skip(3).map(read).collect::<Option<_>>()?;
    (!addresses.is_empty()).then_some(addresses)
}
