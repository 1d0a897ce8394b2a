//! The key file, and all that comes from it: TLS, tokens, and the encryption of stored secrets.

use anyhow::{Context, Result, anyhow, bail};
use berth_client::{SERVER_NAME, Token, fingerprint};
use berth_host::{create_private, write_private};
use berth_model::AttemptId;
use berth_proto::store::v1::ClusterRecord;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use serde::{Deserialize, Serialize};
use std::io;
use std::path::Path;
use std::time::Duration;

use tonic::transport::{Identity, ServerTlsConfig};

const KEY_FILE_FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct KeyFile {
    format: u32,
    secret: String,
    ca_fingerprint: String,
    ca_certificate: String,
    ca_key: String,
    certificate: String,
    key: String,
}

pub struct Keys {
    file: KeyFile,
    master: hmac::Key,
    pub ca_fingerprint: [u8; 32],
}

impl KeyFile {
    fn generate() -> Result<KeyFile> {
        // rcgen's default, P-384, would add milliseconds to every command.
        let generate = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
        let ca_key = generate()?;
        let key = generate()?;
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.distinguished_name.push(DnType::CommonName, "Berth cluster CA");
        let ca = authority.self_signed(&ca_key)?;
        let mut leaf = CertificateParams::new([SERVER_NAME.to_owned(), "localhost".to_owned()])?;
        leaf.distinguished_name.push(DnType::CommonName, SERVER_NAME);
        Ok(KeyFile {
            format: KEY_FILE_FORMAT,
            secret: berth_host::random_id()? + &berth_host::random_id()?,
            ca_fingerprint: hex::encode(fingerprint(ca.der())),
            ca_certificate: ca.pem(),
            certificate: leaf.signed_by(&key, &Issuer::from_params(&authority, &ca_key))?.pem(),
            ca_key: ca_key.serialize_pem(),
            key: key.serialize_pem(),
        })
    }
}

impl Keys {
    pub fn generate() -> Result<Keys> {
        Keys::parse(&serde_json::to_vec(&KeyFile::generate()?)?, Path::new("a new key file"))
    }

    pub fn file_contents(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec_pretty(&self.file)?)
    }

    /// `new` gives the keys to write if there is no such file.
    pub fn load_or_create(path: &Path, new: impl FnOnce() -> Result<Keys>) -> Result<Keys> {
        let shown = path.display();
        if !path.exists() {
            let contents = new()?.file_contents()?;
            // Replicas that start together race to create it, and all use the winner's.
            if let Err(error) = create_private(path, &contents)
                && error.kind() != io::ErrorKind::AlreadyExists
            {
                bail!("can't create the key file {shown}: {error}")
            }
        }
        Keys::parse(&std::fs::read(path).with_context(|| format!("can't read the key file {shown}"))?, path)
    }

    pub fn parse(contents: &[u8], path: &Path) -> Result<Keys> {
        let shown = path.display();
        let damaged = || {
            anyhow!("{shown} isn't a Berth key file: restore it, or name a path that doesn't exist to get a new one")
        };
        let file: KeyFile = serde_json::from_slice(contents).map_err(|_| damaged())?;
        if file.format > KEY_FILE_FORMAT {
            bail!("the key file {shown} is from a newer Berth: upgrade this one");
        }
        let mut ca_fingerprint = [0; 32];
        hex::decode_to_slice(&file.ca_fingerprint, &mut ca_fingerprint).map_err(|_| damaged())?;
        Ok(Keys { master: hmac::Key::new(hmac::HMAC_SHA256, file.secret.as_bytes()), ca_fingerprint, file })
    }

    fn derive(&self, purpose: &str, data: &[u8]) -> [u8; 32] {
        let mut context = hmac::Context::with_key(&self.master);
        for part in [purpose.as_bytes(), b"\0", data].iter() {
            context.update(part);
        }
        let mut derived = [0; 32];
        derived.copy_from_slice(context.sign().as_ref());
        derived
    }

    fn token(&self, name: &str) -> Token {
        Token { ca_fingerprint: self.ca_fingerprint, secret: self.derive("token", name.as_bytes()) }
    }

    pub fn admin_token(&self, generation: u32) -> Token {
        if generation == 0 { self.token("admin") } else { self.token(&format!("admin {generation}")) }
    }

    pub fn join_token(&self, generation: u32) -> Token {
        if generation == 0 { self.token("join") } else { self.token(&format!("join {generation}")) }
    }

    /// From the random key of the request, which is never stored, so that a request that comes twice gives one token.
    pub fn user_token(&self, name: &str, request_key: &str) -> Token {
        self.token(&format!("user {name} {request_key}"))
    }

    pub fn publish(&self, dir: &Path, cluster: &ClusterRecord) -> Result<()> {
        write_private(&dir.join("ca.pem"), self.file.ca_certificate.as_bytes())?;
        write_private(&dir.join("join.token"), (self.join_token(cluster.join_generation).reveal() + "\n").as_bytes())?;
        write_private(
            &dir.join("admin.token"),
            (self.admin_token(cluster.admin_generation).reveal() + "\n").as_bytes(),
        )?;
        Ok(())
    }

    pub fn snapshot_name(&self, owner: &str, generation: u64, sha256: &[u8]) -> String {
        let whose = format!("{owner} {generation}\0");
        hex::encode(&self.derive("snapshot name", &[whose.as_bytes(), sha256].concat())[..20])
    }

    /// The members of that attempt, and nobody else, may run commands for each other under it.
    pub(crate) fn steps_key(&self, attempt: AttemptId) -> String {
        hex::encode(self.derive("steps", &attempt.0.to_be_bytes()))
    }

    /// With it, a node may read that attempt's outputs.
    pub(crate) fn checkpoint_key(&self, attempt: AttemptId) -> String {
        hex::encode(self.derive("checkpoint", &attempt.0.to_be_bytes()))
    }

    /// It follows from the request's key, so a request that comes twice gives one secret.
    pub(crate) fn signing_key(&self, request_key: &str) -> Vec<u8> {
        self.derive("webhook", request_key.as_bytes()).to_vec()
    }

    /// Each archive has a random salt, and so a key of its own.
    pub(crate) fn snapshot_key(&self, salt: &[u8]) -> Result<LessSafeKey> {
        self.key("snapshot key", salt)
    }

    fn key(&self, purpose: &str, data: &[u8]) -> Result<LessSafeKey> {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &self.derive(purpose, data));
        key.map(LessSafeKey::new).map_err(|_| anyhow!("bad key length"))
    }

    pub fn tls(&self) -> ServerTlsConfig {
        let chain = format!("{}{}", self.file.certificate, self.file.ca_certificate);
        ServerTlsConfig::new().identity(Identity::from_pem(chain, &self.file.key)).timeout(Duration::from_secs(10))
    }

    /// A name that is equal for equal contents within a generation, and tells nothing about them.
    pub fn blob_name(&self, generation: u64, contents: &[u8]) -> String {
        hex::encode(&self.derive(&format!("blob name {generation}"), contents)[..20])
    }

    /// Each name has its own key and one plaintext, so the fixed nonce is never used for two messages.
    fn blob_cipher(&self, name: &str) -> Result<(LessSafeKey, Nonce)> {
        Ok((self.key("blob key", name.as_bytes())?, Nonce::assume_unique_for_key([0; NONCE_LEN])))
    }

    pub fn seal(&self, name: &str, mut contents: Vec<u8>) -> Result<Vec<u8>> {
        let (key, nonce) = self.blob_cipher(name)?;
        key.seal_in_place_append_tag(nonce, Aad::empty(), &mut contents)
            .map_err(|_| anyhow!("too large to encrypt"))?;
        Ok(contents)
    }

    pub fn unseal(&self, name: &str, mut sealed: Vec<u8>) -> Result<Vec<u8>> {
        let (key, nonce) = self.blob_cipher(name)?;
        let opened = key.open_in_place(nonce, Aad::empty(), &mut sealed);
        let length = opened.map_err(|_| anyhow!("the stored blob {name} is damaged or missing"))?.len();
        sealed.truncate(length);
        Ok(sealed)
    }
}
