//! Encrypts a synced directory as it streams: a salt, and then pieces that each carry their number and a tag.

use crate::storage::keys::Keys;
use anyhow::{Context, Result};
use bytes::Bytes;
use ring::aead::{Aad, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce};

const SALT_BYTES: usize = 32;
const PIECE_BYTES: usize = 64 << 10;
const SEALED_PIECE_BYTES: usize = PIECE_BYTES + MAX_TAG_LEN;

/// The last piece is marked, so that an archive which was cut short doesn't open.
fn nonce(piece: u64, is_last: bool) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[..8].copy_from_slice(&piece.to_be_bytes());
    nonce[8] = is_last.into();
    Nonce::assume_unique_for_key(nonce)
}

pub(crate) struct Sealer {
    key: LessSafeKey,
    pieces: u64,
    plain: Vec<u8>,
    sealed: Vec<u8>,
}

impl Sealer {
    pub fn new(keys: &Keys) -> Result<Sealer> {
        let salt = berth_host::random_id()?.into_bytes();
        Ok(Sealer { key: keys.snapshot_key(&salt)?, pieces: 0, plain: Vec::new(), sealed: salt })
    }

    /// Gives the bytes to store next.
    pub fn push(&mut self, data: &[u8], is_last: bool) -> Result<Bytes> {
        let mut plain = std::mem::take(&mut self.plain);
        plain.extend_from_slice(data);
        let mut whole = plain.chunks_exact(PIECE_BYTES);
        for piece in &mut whole {
            self.seal(piece, false)?;
        }
        if is_last {
            self.seal(whole.remainder(), true)?;
        } else {
            self.plain = whole.remainder().to_vec();
        }
        Ok(std::mem::take(&mut self.sealed).into())
    }

    fn seal(&mut self, piece: &[u8], is_last: bool) -> Result<()> {
        let mut piece = piece.to_vec();
        let sealed = self.key.seal_in_place_append_tag(nonce(self.pieces, is_last), Aad::empty(), &mut piece);
        sealed.ok().context("too large to encrypt")?;
        self.pieces += 1;
        self.sealed.extend(piece);
        Ok(())
    }
}

pub(crate) struct Opener<'a> {
    keys: &'a Keys,
    key: Option<LessSafeKey>,
    pieces: u64,
    sealed: Vec<u8>,
}

impl<'a> Opener<'a> {
    pub fn new(keys: &'a Keys) -> Self {
        Opener { keys, key: None, pieces: 0, sealed: Vec::new() }
    }

    /// Gives the next bytes of the archive, or `None` if it is damaged.
    pub fn push(&mut self, data: &[u8], is_last: bool) -> Option<Bytes> {
        self.sealed.extend_from_slice(data);
        if self.key.is_none() && self.sealed.len() >= SALT_BYTES {
            self.key = Some(self.keys.snapshot_key(self.sealed.drain(..SALT_BYTES).as_slice()).ok()?);
        }
        let Some(key) = &self.key else { return (!is_last).then(Bytes::new) };
        let mut plain = Vec::new();
        let mut whole = self.sealed.chunks_exact_mut(SEALED_PIECE_BYTES);
        for piece in &mut whole {
            plain.extend_from_slice(key.open_in_place(nonce(self.pieces, false), Aad::empty(), piece).ok()?);
            self.pieces += 1;
        }
        self.sealed = whole.into_remainder().to_vec();
        if is_last {
            plain.extend_from_slice(key.open_in_place(nonce(self.pieces, true), Aad::empty(), &mut self.sealed).ok()?);
        }
        Some(plain.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(keys: &Keys, sealed: &[u8], step: usize) -> Option<Vec<u8>> {
        let mut opener = Opener::new(keys);
        let mut plain = Vec::new();
        for part in sealed.chunks(step) {
            plain.extend(opener.push(part, false)?);
        }
        plain.extend(opener.push(&[], true)?);
        Some(plain)
    }

    #[test]
    fn an_archive_of_any_length_opens_however_it_is_cut_but_not_if_it_is_cut_short() {
        let keys = Keys::generate().unwrap();
        for length in [0, 1, PIECE_BYTES - 1, PIECE_BYTES, PIECE_BYTES + 1, 3 * PIECE_BYTES] {
            let plain = Vec::from_iter((0..length).map(|at| (at % 251) as u8));
            for step in [31, 50_000, 1 << 20] {
                let mut sealer = Sealer::new(&keys).unwrap();
                let mut sealed = Vec::from_iter(plain.chunks(step).flat_map(|part| sealer.push(part, false).unwrap()));
                sealed.extend(sealer.push(&[], true).unwrap());
                assert!(open(&keys, &sealed, step.max(999)) == Some(plain.clone()), "{length} in steps of {step}");
                assert!(open(&keys, &sealed[..sealed.len() - MAX_TAG_LEN], 1 << 20).is_none());
            }
        }
    }
}
