//! Replaces the values of `secrets` in output and in messages.

use berth_proto::v1::Environment;

const MASK: &[u8] = b"***";

pub struct Masker {
    /// Longest first, so that a secret which contains another is masked whole.
    secrets: Vec<Vec<u8>>,
    /// Output that may turn out to be the start of a secret.
    held: Vec<u8>,
}

impl Masker {
    pub fn new(mut secrets: Vec<Vec<u8>>) -> Masker {
        secrets.retain(|secret| !secret.is_empty());
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Masker { secrets, held: Vec::new() }
    }

    pub fn of(environment: &Environment) -> Masker {
        Masker::new(environment.secrets.iter().map(|secret| secret.value.to_vec()).collect())
    }

    pub fn has_secrets(&self) -> bool {
        !self.secrets.is_empty()
    }

    /// For text that is whole.
    pub fn mask(&mut self, text: &str) -> String {
        String::from_utf8_lossy(&self.push(text.as_bytes(), true)).into_owned()
    }

    /// Gives as much as is known to be safe.
    pub fn push(&mut self, output: &[u8], is_end: bool) -> Vec<u8> {
        self.held.extend_from_slice(output);
        let mut masked = Vec::with_capacity(self.held.len());
        let mut rest = &self.held[..];
        loop {
            let starts_one = |byte: &u8| self.secrets.iter().any(|secret| secret[0] == *byte);
            let plain = rest.iter().position(starts_one).unwrap_or(rest.len());
            masked.extend_from_slice(&rest[..plain]);
            rest = &rest[plain..];
            let may_grow_into = |secret: &Vec<u8>| secret.len() > rest.len() && secret.starts_with(rest);
            if rest.is_empty() || (!is_end && self.secrets.iter().any(may_grow_into)) {
                break;
            }
            let secret = self.secrets.iter().find(|secret| rest.starts_with(secret));
            masked.extend_from_slice(if secret.is_some() { MASK } else { &rest[..1] });
            rest = &rest[secret.map_or(1, Vec::len)..];
        }
        self.held = rest.to_vec();
        masked
    }
}
