//! The text of a token that the controller makes. It also says how to recognise the cluster:
//! `lv1.SECRET.PIN`, and for joining `.ADDRESS` after that.

use std::net::SocketAddr;

use levada_system::random_hex;

use crate::tls::Pin;

const PREFIX: &str = "lv1";

/// Makes a new token. A join token also has the controller's address.
pub fn mint(pin: Pin, controller: Option<SocketAddr>) -> String {
    let address = controller.map(|address| format!(".{}", hex::encode(address.to_string())));
    format!("{PREFIX}.{}.{pin}{}", random_hex(24), address.unwrap_or_default())
}

pub fn pin_of(token: &str) -> Option<Pin> {
    token.strip_prefix(PREFIX)?.split('.').nth(2)?.parse().ok()
}

pub fn controller_of(token: &str) -> Option<SocketAddr> {
    String::from_utf8(hex::decode(token.split('.').nth(3)?).ok()?).ok()?.parse().ok()
}
