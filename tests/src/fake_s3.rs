//! A stand-in for a store that speaks only the plainest S3, and fails when it is told to. Like Google's it has no bulk
//! delete, and like several others no `If-None-Match`.

use crate::{Shell, free_address};
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

const BUCKET: &str = "/berth";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mood {
    #[default]
    Works,
    /// Requests wait for another mood, and are then carried out even if their caller has left.
    Hangs,
    /// Half of all requests fail, and half of those after they were carried out.
    Flaky,
    RefusesDeletes,
}

#[derive(Default)]
struct Contents {
    mood: Mood,
    objects: BTreeMap<String, Bytes>,
    /// Of multipart uploads, by upload and number.
    parts: BTreeMap<(String, u32), Bytes>,
    waiting: usize,
}

pub struct FakeS3 {
    address: String,
    contents: Arc<Mutex<Contents>>,
    _runtime: tokio::runtime::Runtime,
}

impl FakeS3 {
    /// The shell's variables then name it.
    pub fn start(shell: &mut Shell) -> FakeS3 {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let s3 = FakeS3 { address: free_address(), contents: Arc::default(), _runtime: runtime };
        let listener = s3._runtime.block_on(tokio::net::TcpListener::bind(&s3.address)).unwrap();
        let service =
            axum::Router::new().fallback(serve).layer(DefaultBodyLimit::disable()).with_state(s3.contents.clone());
        s3._runtime.spawn(axum::serve(listener, service).into_future());
        shell.export("AWS_ACCESS_KEY_ID", "test");
        shell.export("AWS_SECRET_ACCESS_KEY", "test");
        shell.export("AWS_ENDPOINT_URL_S3", format!("http://{}", s3.address));
        shell.export("BERTH_OBJECT_STORE", "s3://berth");
        s3
    }

    pub fn set(&self, mood: Mood) {
        self.contents.lock().unwrap().mood = mood;
    }

    pub fn objects(&self) -> BTreeMap<String, Bytes> {
        self.contents.lock().unwrap().objects.clone()
    }

    /// How many requests hang.
    pub fn waiting(&self) -> usize {
        self.contents.lock().unwrap().waiting
    }
}

async fn serve(
    State(contents): State<Arc<Mutex<Contents>>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let carry_out = async move {
        contents.lock().unwrap().waiting += 1;
        while contents.lock().unwrap().mood == Mood::Hangs {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let mut contents = contents.lock().unwrap();
        contents.waiting -= 1;
        let fails = contents.mood == Mood::Flaky && fastrand::bool();
        if (fails && fastrand::bool()) || (contents.mood == Mood::RefusesDeletes && method == Method::DELETE) {
            return StatusCode::INTERNAL_SERVER_ERROR.into_response();
        }
        let answer = contents.answer(&method, &uri, &headers, body);
        if fails { StatusCode::INTERNAL_SERVER_ERROR.into_response() } else { answer }
    };
    tokio::spawn(carry_out).await.unwrap()
}

impl Contents {
    fn answer(&mut self, method: &Method, uri: &Uri, headers: &HeaderMap, body: Bytes) -> Response {
        let name = uri.path().strip_prefix(BUCKET).unwrap_or_default().trim_start_matches('/').to_owned();
        let pairs = uri.query().unwrap_or_default().split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        let query = BTreeMap::from_iter(pairs.map(|(key, value)| (key, value.replace("%2F", "/"))));
        let stored = [("etag", "\"1\""), ("last-modified", "Mon, 01 Jan 2024 00:00:00 GMT")];
        match (method.as_str(), query.get("uploadId").cloned()) {
            _ if headers.contains_key("if-none-match") || query.contains_key("delete") => {
                StatusCode::NOT_IMPLEMENTED.into_response()
            }
            ("GET", _) if name.is_empty() => self.list(query.get("prefix").map_or("", String::as_str)).into_response(),
            ("GET" | "HEAD", _) => match self.objects.get(&name) {
                Some(object) => (stored, read(object, headers)).into_response(),
                None => StatusCode::NOT_FOUND.into_response(),
            },
            ("PUT", None) => {
                self.objects.insert(name, body);
                stored.into_response()
            }
            ("PUT", Some(upload)) => {
                self.parts.insert((upload, query["partNumber"].parse().unwrap()), body);
                stored.into_response()
            }
            ("POST", None) => format!(
                "<InitiateMultipartUploadResult><UploadId>{}</UploadId></InitiateMultipartUploadResult>",
                fastrand::u64(..)
            )
            .into_response(),
            ("POST", Some(upload)) => {
                let parts = self.parts.iter().filter(|((of, _), _)| *of == upload);
                self.objects.insert(name, Vec::from_iter(parts.map(|(_, part)| &part[..])).concat().into());
                "<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>".into_response()
            }
            (_, Some(_)) => StatusCode::NO_CONTENT.into_response(),
            (_, None) => {
                self.objects.remove(&name);
                StatusCode::NO_CONTENT.into_response()
            }
        }
    }

    fn list(&self, prefix: &str) -> String {
        let describe = |(name, object): (&String, &Bytes)| {
            format!(
                "<Contents><Key>{name}</Key><Size>{}</Size><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>",
                object.len()
            )
        };
        let found: String = self.objects.iter().filter(|(name, _)| name.starts_with(prefix)).map(describe).collect();
        format!("<ListBucketResult>{found}</ListBucketResult>")
    }
}

fn read(object: &Bytes, headers: &HeaderMap) -> Response {
    let range = headers.get("range").and_then(|range| range.to_str().ok()?.strip_prefix("bytes=")?.split_once('-'));
    let Some((first, last)) = range else { return object.clone().into_response() };
    let (first, last): (usize, usize) = (first.parse().unwrap(), last.parse().unwrap());
    let range = [("content-range", format!("bytes {first}-{last}/{}", object.len()))];
    (StatusCode::PARTIAL_CONTENT, range, object.slice(first..=last)).into_response()
}
