//! Encrypts secrets for the disk or the database.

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

    /// Encrypts a text, and returns it in hex. It opens only under the same name.
    pub fn seal(&self, name: &str, text: &str) -> String {
        hex::encode(self.seal_bytes(name, text.into()))
    }

    pub fn open(&self, name: &str, sealed: &str) -> Option<String> {
        String::from_utf8(self.open_bytes(name, hex::decode(sealed).ok()?)?).ok()
    }

    /// Encrypts bytes, and puts the nonce before them.
    pub fn seal_bytes(&self, name: &str, mut bytes: Vec<u8>) -> Vec<u8> {
        let mut nonce = [0; NONCE_LEN];
        getrandom::fill(&mut nonce).expect("Linux always has random bytes");
        let sealed = self.0.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(name),
            &mut bytes,
        );
        sealed.expect("it is far below the cipher's limit");
        [&nonce, &bytes[..]].concat()
    }

    pub fn open_bytes(&self, name: &str, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk_mut()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        Some(self.0.open_in_place(nonce, Aad::from(name), rest).ok()?.to_vec())
    }
}
