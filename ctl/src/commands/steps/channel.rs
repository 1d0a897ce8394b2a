//! Messages between two members of a job, which only those who have the attempt's key can write or read.

use anyhow::{Result, anyhow, ensure};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

/// It is more than a command and its variables can be.
const MAX_MESSAGE_BYTES: u32 = 16 << 20;

/// One direction of one connection has a key of its own, so its messages can simply be counted.
pub struct Half<Stream> {
    stream: Stream,
    key: LessSafeKey,
    count: u64,
}

pub type Receiver = Half<OwnedReadHalf>;
pub type Sender = Half<OwnedWriteHalf>;

pub async fn open(mut stream: TcpStream, secret: &[u8]) -> Result<(Receiver, Sender)> {
    stream.set_nodelay(true)?;
    let own = berth_host::random_id()?.into_bytes();
    let mut theirs = vec![0; own.len()];
    stream.write_all(&own).await?;
    stream.read_exact(&mut theirs).await?;
    ensure!(own != theirs, "the other end only echoes");
    let (reader, writer) = stream.into_split();
    Ok((Half::new(reader, secret, [&theirs, &own])?, Half::new(writer, secret, [&own, &theirs])?))
}

impl<Stream> Half<Stream> {
    fn new(stream: Stream, secret: &[u8], salts: [&[u8]; 2]) -> Result<Half<Stream>> {
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), &salts.concat());
        let key = UnboundKey::new(&CHACHA20_POLY1305, derived.as_ref()).map_err(|_| anyhow!("bad key length"))?;
        Ok(Half { stream, key: LessSafeKey::new(key), count: 0 })
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = [0; NONCE_LEN];
        nonce[..8].copy_from_slice(&self.count.to_le_bytes());
        self.count += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

impl Sender {
    pub async fn send(&mut self, kind: u8, data: &[u8]) -> Result<()> {
        let mut message = [&[kind], data].concat();
        let nonce = self.next_nonce();
        self.key.seal_in_place_append_tag(nonce, Aad::empty(), &mut message).map_err(|_| anyhow!("it is too long"))?;
        Ok(self.stream.write_all(&[&(message.len() as u32).to_be_bytes()[..], &message].concat()).await?)
    }
}

impl Receiver {
    /// Gives the kind and the data. If it is dropped half-way, nothing more can be received.
    pub async fn receive(&mut self) -> Result<(u8, Vec<u8>)> {
        let length = self.stream.read_u32().await?;
        ensure!(length <= MAX_MESSAGE_BYTES, "a message is too long");
        let mut sealed = Vec::new();
        (&mut self.stream).take(length.into()).read_to_end(&mut sealed).await?;
        let nonce = self.next_nonce();
        let message = self.key.open_in_place(nonce, Aad::empty(), &mut sealed).ok().and_then(|it| it.split_first());
        message.map(|(kind, data)| (*kind, data.to_vec())).ok_or_else(|| anyhow!("the other end isn't of this job"))
    }
}
