//! Tokens. Each carries the fingerprint of its cluster's CA, so an address and a token are all that a client needs.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;

const PREFIX: &str = "berth1_";

#[derive(Clone)]
pub struct Token {
    pub ca_fingerprint: [u8; 32],
    pub secret: [u8; 32],
}

pub fn fingerprint(certificate: &[u8]) -> [u8; 32] {
    let mut fingerprint = [0; 32];
    fingerprint.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, certificate).as_ref());
    fingerprint
}

impl Token {
    pub fn parse(text: &str) -> Option<Token> {
        let bytes = BASE64.decode(text.trim().strip_prefix(PREFIX)?).ok()?;
        let (ca_fingerprint, secret) = bytes.split_first_chunk()?;
        Some(Token { ca_fingerprint: *ca_fingerprint, secret: secret.try_into().ok()? })
    }

    /// Not `Display`, so that no log line shows a token by accident.
    pub fn reveal(&self) -> String {
        format!("{PREFIX}{}", BASE64.encode([self.ca_fingerprint, self.secret].concat()))
    }
}
