//! Sends an exporter's requests to the collector in parts that it takes.
//!
//! The SDK can't divide a collection of metrics, and only its HTTP exporter lets a request be changed. So that one
//! always makes the requests, with their headers and retries, and they leave from here by HTTP or by gRPC.

use super::split::{Layout, split};
use bytes::Bytes;
use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::uri::PathAndQuery;
use http::{Request, Response, StatusCode, request};
use opentelemetry_http::{HttpClient, HttpError};
use prost::Message;
use std::io::{self, Read};
use std::time::Duration;
use tokio::runtime::Handle;
use tonic::codec::CompressionEncoding;
use tonic::metadata::MetadataMap;
use tonic::transport::Channel;
use tonic::{Code, Extensions};

/// By default, a collector takes 4 MiB by gRPC and 20 MiB by HTTP, and a proxy before it often 1 MiB.
const MAX_REQUEST_BYTES: usize = 1_000_000;

#[derive(Clone, Debug)]
pub enum Transport {
    Http(reqwest::Client),
    Grpc(Channel, PathAndQuery),
}

#[derive(Clone, Debug)]
pub struct Sender {
    pub transport: Transport,
    pub layout: Layout,
    /// For each part.
    pub timeout: Duration,
    /// Exporters have threads of their own, outside it.
    pub runtime: Handle,
}

/// Any request or response of OTLP, each of which has only its first field.
#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    contents: Vec<Bytes>,
}

type Answer = Result<Response<Bytes>, HttpError>;

#[tonic::async_trait]
impl HttpClient for Sender {
    async fn send_bytes(&self, request: Request<Bytes>) -> Answer {
        let (head, body) = request.into_parts();
        let is_gzipped = head.headers.contains_key(CONTENT_ENCODING);
        let body = if is_gzipped { read_all(GzDecoder::new(&body[..]))?.into() } else { body };
        let mut answer = Response::default();
        for mut part in split(&body, self.layout, MAX_REQUEST_BYTES)? {
            if is_gzipped && matches!(self.transport, Transport::Http(_)) {
                part = read_all(GzEncoder::new(&part[..], Compression::default()))?;
            }
            let sent = self.transport.clone().send(head.clone(), part.into());
            let timeout = self.timeout;
            answer = self.runtime.spawn(async move { tokio::time::timeout(timeout, sent).await? }).await??;
            if !answer.status().is_success() {
                break;
            }
        }
        Ok(answer)
    }
}

fn read_all(mut reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).map(|_| bytes)
}

impl Transport {
    async fn send(self, mut head: request::Parts, body: Bytes) -> Answer {
        let (channel, method) = match self {
            Transport::Http(client) => return client.send_bytes(Request::from_parts(head, body)).await,
            Transport::Grpc(channel, method) => (channel, method),
        };
        let mut client = tonic::client::Grpc::new(channel);
        head.headers.remove(CONTENT_TYPE);
        if head.headers.remove(CONTENT_ENCODING).is_some() {
            client = client.send_compressed(CompressionEncoding::Gzip).accept_compressed(CompressionEncoding::Gzip);
        }
        let metadata = MetadataMap::from_headers(head.headers);
        let request = tonic::Request::from_parts(metadata, Extensions::default(), Envelope::decode(body)?);
        client.ready().await?;
        let status = match client.unary(request, method, tonic_prost::ProstCodec::<_, Envelope>::default()).await {
            Ok(answer) => return Ok(Response::new(answer.into_inner().encode_to_vec().into())),
            Err(status) => status,
        };
        let as_http = match status.code() {
            // The exporter tries again after this, as OTLP asks for these codes.
            Code::Cancelled
            | Code::DeadlineExceeded
            | Code::Aborted
            | Code::OutOfRange
            | Code::Unavailable
            | Code::DataLoss => StatusCode::SERVICE_UNAVAILABLE,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::Unimplemented => StatusCode::NOT_FOUND,
            _ => StatusCode::BAD_REQUEST,
        };
        Ok(Response::builder().status(as_http).body(status.message().to_owned().into())?)
    }
}
