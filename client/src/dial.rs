//! Dials a controller over TLS, trusting only the CA that the token names.

use crate::token::{Token, fingerprint};
use futures_util::stream::{FuturesUnordered, StreamExt};
use hyper_util::rt::TokioIo;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};

/// The name in every controller's certificate. Identity comes from the CA, so any address may lead there.
pub const SERVER_NAME: &str = "berth";
const NOT_BERTH: &str = "what listens there isn't a Berth controller; a balancer or an ingress must pass TLS through";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long an address may take before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const KEEP_ALIVE: Duration = Duration::from_secs(2);

pub type Connection = InterceptedService<Channel, Bearer>;

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("can't reach the controller at {0}")]
    Unreachable(String),
    #[error("the token is for another cluster than the one at {0}")]
    OtherCluster(String),
}

/// For the libraries that make their own TLS connections. They panic if the process has chosen no provider.
pub fn choose_tls_provider() {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but needs only a C compiler to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, tonic::Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

#[derive(Clone)]
pub struct Dialer {
    addresses: Vec<String>,
    tls: TlsConnector,
    bearer: Bearer,
    /// Where the next dial starts, so that a controller that answers but can't reach the leader is passed over.
    next: usize,
    pings: bool,
}

impl Dialer {
    /// `addresses` is `host:port`, several separated by commas. The error says what is wrong with an argument.
    pub fn new(addresses: &str, token: &str) -> Result<Dialer, String> {
        let token = Token::parse(token).ok_or("this isn't a whole Berth token: copy it again from its file")?;
        let addresses: Vec<String> = addresses.split(',').map(|address| address.trim().to_owned()).collect();
        let has_port = |address: &str| address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        if let Some(wrong) = addresses.iter().find(|address| !has_port(address) || address.contains('/')) {
            return Err(format!("`{wrong}` isn't a controller's address: write HOST:PORT"));
        }
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but needs only a C compiler to build")]
        let mut provider = rustls::crypto::ring::default_provider();
        // If P-384 is on offer at all the server insists on it, which would add milliseconds to every command.
        provider.kx_groups.retain(|group| group.name() == rustls::NamedGroup::X25519);
        let provider = Arc::new(provider);
        let verifier = Arc::new(PinnedAuthority { fingerprint: token.ca_fingerprint, provider: provider.clone() });
        let versions = ClientConfig::builder_with_provider(provider).with_protocol_versions(&[&rustls::version::TLS13]);
        let mut config = versions
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec()];
        let mut bearer: AsciiMetadataValue =
            format!("Bearer {}", token.reveal()).parse().map_err(|_| "the token isn't text")?;
        bearer.set_sensitive(true);
        Ok(Dialer { addresses, tls: Arc::new(config).into(), bearer: Bearer(bearer), next: 0, pings: true })
    }

    pub fn with_token(&self, token: &str) -> Result<Dialer, String> {
        Ok(Dialer { next: self.next, pings: self.pings, ..Dialer::new(&self.addresses.join(","), token)? })
    }

    /// The address that was dialled last.
    pub fn address(&self) -> &str {
        &self.addresses[(self.next + self.addresses.len() - 1) % self.addresses.len()]
    }

    /// A dialer for that address alone, with pings.
    pub fn same_controller(&self) -> Dialer {
        Dialer { addresses: vec![self.address().to_owned()], next: 0, pings: true, ..self.clone() }
    }

    /// For a caller that has heartbeats of its own.
    pub fn without_pings(self) -> Dialer {
        Dialer { pings: false, ..self }
    }

    /// Tries each address once.
    pub async fn dial(&mut self) -> Result<Connection, ConnectError> {
        Ok(InterceptedService::new(self.dial_without_token().await?, self.bearer.clone()))
    }

    /// For calls that bring their own token.
    pub async fn dial_without_token(&mut self) -> Result<Channel, ConnectError> {
        let (position, channel) = self.first_to_answer().await?;
        self.next = (position + 1) % self.addresses.len();
        Ok(channel)
    }

    async fn first_to_answer(&self) -> Result<(usize, Channel), ConnectError> {
        let open = |position: usize| async move {
            let timed_out = |_| Err(io::Error::other(format!("no answer within {} s", CONNECT_TIMEOUT.as_secs())));
            let opened = tokio::time::timeout(CONNECT_TIMEOUT, self.open(&self.addresses[position])).await;
            (position, opened.unwrap_or_else(timed_out))
        };
        let mut untried = (self.next..self.addresses.len()).chain(0..self.next);
        let mut tries = FuturesUnordered::new();
        let mut causes = Vec::new();
        let mut other_cluster = None;
        loop {
            tries.extend(untried.next().map(open));
            let (address, error) = match tokio::time::timeout(HEAD_START, tries.next()).await {
                Ok(Some((position, Ok(channel)))) => return Ok((position, channel)),
                Ok(Some((position, Err(error)))) => (&self.addresses[position], error),
                Ok(None) => break,
                Err(_) => continue,
            };
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
                    other_cluster = Some(address.clone())
                }
                Some(_) => causes.push(format!("{address} ({NOT_BERTH})")),
                None => {
                    causes.push(format!("{address} ({})", error.to_string().split(" (os").next().unwrap_or_default()))
                }
            }
        }
        Err(other_cluster.map_or_else(|| ConnectError::Unreachable(causes.join(" or ")), ConnectError::OtherCluster))
    }

    async fn open(&self, address: &str) -> io::Result<Channel> {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        // An ingress chooses its backend by this name. An IP address can't be sent as one.
        let name = match ServerName::try_from(address.rsplit_once(':').unwrap_or_default().0) {
            Ok(host @ ServerName::DnsName(_)) => host.to_owned(),
            _ => ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?,
        };
        // rustls would read 4 KiB at a time.
        let tcp = tokio::io::BufReader::with_capacity(64 << 10, tcp);
        let mut stream = Some(TokioIo::new(self.tls.connect(name, tcp).await?));
        // The channel gets this one connection. When that breaks, callers dial again, perhaps another controller.
        let once = tower::service_fn(move |_| {
            std::future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
        });
        let endpoint = Endpoint::from_static("http://berth")
            .initial_connection_window_size(16 << 20)
            .max_frame_size(berth_proto::MAX_FRAME_BYTES);
        let endpoint = if self.pings {
            endpoint.http2_keep_alive_interval(KEEP_ALIVE).keep_alive_timeout(2 * KEEP_ALIVE)
        } else {
            endpoint
        };
        endpoint.connect_with_connector(once).await.map_err(io::Error::other)
    }
}

#[derive(Debug)]
struct PinnedAuthority {
    fingerprint: [u8; 32],
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for PinnedAuthority {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        // The name goes first, since it tells another cluster's controller from a server that is none.
        let name = &ServerName::try_from(SERVER_NAME).map_err(|_| CertificateError::NotValidForName)?;
        rustls::client::verify_server_name(&rustls::server::ParsedCertificate::try_from(leaf)?, name)?;
        let authority = chain.iter().find(|certificate| fingerprint(certificate) == self.fingerprint);
        let mut roots = RootCertStore::empty();
        roots.add(authority.ok_or(CertificateError::UnknownIssuer)?.clone())?;
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), self.provider.clone()).build();
        verifier.map_err(|_| CertificateError::UnknownIssuer)?.verify_server_cert(leaf, &[], name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
