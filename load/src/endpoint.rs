//! The server's address, and connections to it.

use crate::error::{Error, Failure};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{HeaderValue, Method, Request, Uri};
use http_body_util::Full;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub struct Endpoint {
    /// It is as messages show it.
    pub url: String,
    pub key: Option<String>,
    authorization: Option<HeaderValue>,
    host: HeaderValue,
    /// The path before `/v1`.
    root: String,
    addresses: Vec<SocketAddr>,
    /// The position of the address that has last worked.
    preferred: AtomicUsize,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

/// Its reader is polled by the request that has it, which spares a wake-up of another task for each chunk.
pub struct Connection {
    pub sender: SendRequest<Full<Bytes>>,
    /// It is `None` once the connection has closed.
    pub reader: Option<Pin<Box<dyn Future<Output = hyper::Result<()>>>>>,
}

fn tls_connector() -> Result<TlsConnector, rustls::Error> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but needs only a C compiler to build")]
    let config = rustls::ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
    Ok(Arc::new(config).into())
}

async fn handshake(stream: impl AsyncRead + AsyncWrite + Unpin + 'static) -> io::Result<Connection> {
    let (sender, reader) = http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    Ok(Connection { sender, reader: Some(Box::pin(reader)) })
}

impl Endpoint {
    /// `url` may lack its scheme, and may go on to `/v1` or to an endpoint below that.
    pub fn new(url: &str, key: Option<String>) -> Result<Endpoint, Error> {
        let wrong =
            || Error::Input("`url` must look like `http://HOST:PORT`, with any key in OPENAI_API_KEY".to_owned());
        let whole = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let uri: Uri = whole.trim().parse().map_err(|_| wrong())?;
        let authority =
            uri.authority().filter(|it| !it.as_str().contains('@') && uri.query().is_none()).ok_or_else(wrong)?;
        let scheme = uri.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https")).ok_or_else(wrong)?;
        let mut root = uri.path().trim_end_matches('/');
        for ending in ["/completions", "/chat", "/v1"] {
            root = root.strip_suffix(ending).unwrap_or(root);
        }
        let url = format!("{scheme}://{authority}{root}");
        let name = authority.host().trim_matches(['[', ']']);
        let port = match authority.port_u16() {
            None if authority.as_str() != authority.host() => return Err(wrong()),
            port => port.unwrap_or(if scheme == "https" { 443 } else { 80 }),
        };
        let unknown = |error| Error::Server(format!("the server at {url} can't be reached: {error}"));
        let addresses = match name {
            // An image may have no `/etc/hosts` that says so.
            "localhost" => vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()],
            _ => (name, port).to_socket_addrs().map_err(unknown)?.collect(),
        };
        let tls = match scheme {
            "https" => {
                let connector = tls_connector().map_err(io::Error::other)?;
                Some((connector, ServerName::try_from(name.to_owned()).map_err(|_| wrong())?))
            }
            _ => None,
        };
        let key = key.map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        let authorization = key.as_ref().map(|key| HeaderValue::try_from(format!("Bearer {key}"))).transpose();
        Ok(Endpoint {
            authorization: authorization
                .map_err(|_| Error::Input("OPENAI_API_KEY must be one line of text".to_owned()))?,
            host: authority.as_str().try_into().map_err(|_| wrong())?,
            root: root.to_owned(),
            preferred: AtomicUsize::new(0),
            url,
            key,
            addresses,
            tls,
        })
    }

    /// A request with no body is a GET.
    pub fn request(&self, path: &str, body: Bytes) -> Request<Full<Bytes>> {
        let method = if body.is_empty() { Method::GET } else { Method::POST };
        let mut request = Request::new(Full::new(body));
        *request.method_mut() = method;
        *request.uri_mut() = format!("{}{path}", self.root).parse().unwrap_or_default();
        let headers = request.headers_mut();
        headers.insert(HOST, self.host.clone());
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.extend(self.authorization.clone().map(|value| (AUTHORIZATION, value)));
        request
    }

    async fn connect_to(&self, address: SocketAddr) -> io::Result<Connection> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        match &self.tls {
            // It is boxed, since every request's future would otherwise have room for a TLS session.
            Some((connector, name)) => {
                Box::pin(async { handshake(connector.connect(name.clone(), stream).await?).await }).await
            }
            None => handshake(stream).await,
        }
    }

    pub async fn connect(&self) -> Result<Connection, Failure> {
        let first = self.preferred.load(Ordering::Relaxed);
        let mut cause = None;
        for position in (first..self.addresses.len()).chain(0..first) {
            match self.connect_to(self.addresses[position]).await {
                Ok(connection) => {
                    self.preferred.store(position, Ordering::Relaxed);
                    return Ok(connection);
                }
                Err(error) => _ = cause.get_or_insert(error.to_string()),
            }
        }
        Err(Failure::Unreachable(cause.unwrap_or_default()))
    }
}
