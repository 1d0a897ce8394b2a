//! Accepts connections: with TLS, from the named proxy alone, or as they are on loopback.

use anyhow::{Context, Result};
use ipnet::IpNet;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

type Connection = (Box<dyn Stream>, SocketAddr);

pub struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    /// With none, anyone may connect.
    proxies: Vec<IpNet>,
    /// They go on side by side, so that a slow one holds up no other.
    handshakes: JoinSet<Option<Connection>>,
}

pub fn tls((certificate, key): (&Path, &Path)) -> Result<TlsAcceptor> {
    berth_client::choose_tls_provider();
    let provider = CryptoProvider::get_default().context("there is no provider of TLS")?.clone();
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.with_context(|| format!("can't read a certificate from {}", certificate.display()))?;
    let private =
        PrivateKeyDer::from_pem_file(key).with_context(|| format!("can't read a key from {}", key.display()))?;
    let config = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let config = config.with_no_client_auth().with_single_cert(chain, private);
    let config = config.with_context(|| format!("{} doesn't go with {}", key.display(), certificate.display()))?;
    Ok(Arc::new(config).into())
}

impl Listener {
    pub fn new(socket: TcpListener, tls: Option<TlsAcceptor>, proxies: Vec<IpNet>) -> Listener {
        Listener { socket, tls, proxies, handshakes: JoinSet::new() }
    }
}

impl axum::serve::Listener for Listener {
    type Io = Box<dyn Stream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> Connection {
        loop {
            let (stream, peer) = tokio::select! {
                accepted = axum::serve::Listener::accept(&mut self.socket) => accepted,
                Some(finished) = self.handshakes.join_next() => match finished {
                    Ok(Some(connection)) => return connection,
                    _ => continue,
                },
            };
            let _ = stream.set_nodelay(true);
            if let Some(tls) = &self.tls {
                let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.accept(stream));
                self.handshakes.spawn(async move { Some((Box::new(handshake.await.ok()?.ok()?) as Self::Io, peer)) });
            } else if self.proxies.is_empty() || self.proxies.iter().any(|it| it.contains(&peer.ip().to_canonical())) {
                return (Box::new(stream), peer);
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}
