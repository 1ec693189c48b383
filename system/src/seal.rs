//! Encrypts secrets for the disk.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};

pub struct Sealer(LessSafeKey);

impl Sealer {
    /// Makes a sealer. `key` must be random, not a password.
    pub fn new(key: &[u8]) -> Self {
        let root = Salt::new(HKDF_SHA256, b"levada secrets 1").extract(key);
        let derived = root.expand(&[], &CHACHA20_POLY1305).expect("a key is short enough");
        Self(LessSafeKey::new(UnboundKey::from(derived)))
    }

    /// Encrypts a text, and returns it in hex with its nonce first. It opens only under the same
    /// name.
    pub fn seal(&self, name: &str, text: &str) -> String {
        let (mut nonce, mut bytes) = ([0; NONCE_LEN], text.as_bytes().to_vec());
        getrandom::fill(&mut nonce).expect("Linux always has random bytes");
        let sealed = self.0.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(name),
            &mut bytes,
        );
        sealed.expect("a secret is short enough");
        hex::encode(nonce) + &hex::encode(bytes)
    }

    pub fn open(&self, name: &str, sealed: &str) -> Option<String> {
        let mut bytes = hex::decode(sealed).ok()?;
        let (nonce, rest) = bytes.split_first_chunk_mut()?;
        let text = self
            .0
            .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), rest)
            .ok()?;
        String::from_utf8(text.to_vec()).ok()
    }
}
