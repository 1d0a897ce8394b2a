//! Which request leads where, and what every answer carries.

use super::cache::Json;
use super::cluster::Feed;
use super::downloads::Tickets;
use super::problem::{bad_request, problem, status_of};
use super::sessions::{Sessions, Viewer};
use super::{jobs, results};
use crate::commands::report;
use anyhow::Result;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use berth_client::Id;
use berth_proto::v1::Target;
use http::header::{AUTHORIZATION, CONTENT_TYPE, ETAG, HOST, IF_NONE_MATCH, ORIGIN};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use reqwest::Url;
use serde::de::DeserializeOwned;
use serde_json::json;
use std::rc::Rc;

const SHELL: &str = include_str!("page/shell.html");
const STYLE: &str = include_str!("page/web.css");
const ICON: &str = include_str!("page/icon.svg");
const SCRIPT: &str = concat!(
    include_str!("page/session.js"),
    include_str!("page/parts.js"),
    include_str!("page/cluster.js"),
    include_str!("page/jobs.js"),
    include_str!("page/job.js"),
    include_str!("page/results.js"),
    include_str!("page/main.js")
);
const MAX_SECRET_BYTES: usize = 1024;

const HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; \
         form-action 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub struct Site {
    sessions: Sessions,
    /// Without one it serves loopback, under any port, since ssh may have forwarded it.
    url: Option<Url>,
    feed: Rc<Feed>,
    tickets: Tickets,
}

pub fn parse_target(text: &str) -> Result<Target> {
    match text.trim().parse() {
        Ok(Id::Number(target)) => Ok(target),
        _ => Err(bad_request("an id is a job's number, such as 12, or a point's, such as 12.7")),
    }
}

fn header(request: &Parts, name: impl http::header::AsHeaderName) -> Option<&str> {
    request.headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn query<T: DeserializeOwned>(request: &Parts) -> Result<T> {
    let parsed = serde_urlencoded::from_str(request.uri.query().unwrap_or_default());
    parsed.map_err(|error| bad_request(format!("the address has a wrong part after `?`: {error}")))
}

fn file(kind: &'static str, contents: String) -> Response {
    ([(CONTENT_TYPE, format!("{kind}; charset=utf-8"))], contents).into_response()
}

fn json_response(request: &Parts, Json { bytes, tag }: Json) -> Response {
    if header(request, IF_NONE_MATCH) == Some(&tag) {
        return StatusCode::NOT_MODIFIED.into_response();
    }
    ([(CONTENT_TYPE, "application/json".to_owned()), (ETAG, tag)], bytes).into_response()
}

fn no_such_page() -> anyhow::Error {
    problem(StatusCode::NOT_FOUND, "there is no such page")
}

impl Site {
    pub fn new(sessions: Sessions, url: Option<Url>) -> Site {
        Site { sessions, url, feed: Rc::default(), tickets: Tickets::default() }
    }

    /// Another site's page may send requests here, and its name may even be made to lead here.
    fn check_origin(&self, request: &Parts) -> Result<()> {
        let scheme = self.url.as_ref().map_or("http", Url::scheme);
        let asked = Url::parse(&format!("{scheme}://{}", header(request, HOST).unwrap_or_default())).ok();
        let asked = asked.filter(|asked| match &self.url {
            Some(url) => asked.origin() == url.origin(),
            None => matches!(asked.host_str(), Some("127.0.0.1" | "localhost" | "[::1]")),
        });
        let Some(asked) = asked else {
            let own = self.url.as_ref().map_or("localhost".to_owned(), Url::to_string);
            return Err(problem(StatusCode::MISDIRECTED_REQUEST, format!("this server answers only as {own}")));
        };
        match header(request, ORIGIN) {
            Some(origin) if origin != asked.origin().ascii_serialization() => {
                Err(problem(StatusCode::FORBIDDEN, "pages of other sites may not call this server"))
            }
            _ => Ok(()),
        }
    }

    pub async fn answer(&self, request: Request) -> Response {
        let mut response = self.route(request).await.unwrap_or_else(|error| {
            let body = json!({"error": format!("{error:#}"), "takes_tokens": self.sessions.takes_tokens()});
            (status_of(&error), [(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
        });
        for (name, value) in HEADERS {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }

    async fn route(&self, request: Request) -> Result<Response> {
        let (request, body) = request.into_parts();
        self.check_origin(&request)?;
        let session = header(&request, AUTHORIZATION).and_then(|it| it.strip_prefix("Bearer ")).unwrap_or_default();
        let path = Vec::from_iter(request.uri.path().split('/').filter(|part| !part.is_empty()));
        Ok(match (request.method.as_str(), &path[..]) {
            ("GET", [] | ["jobs"] | ["jobs", _] | ["results"] | ["compare"]) => {
                file("text/html", SHELL.replacen("<!--SECTIONS-->", report::SECTIONS, 1))
            }
            ("GET", ["web.js"]) => file("text/javascript", [report::SCRIPT, SCRIPT].concat()),
            ("GET", ["web.css"]) => file("text/css", [report::STYLE, STYLE].concat()),
            ("GET", ["icon.svg"]) => file("image/svg+xml", ICON.to_owned()),
            ("GET", ["downloads", ticket]) => self.tickets.redeem(ticket).await?,
            ("POST", ["api", "session"]) => {
                let secret = axum::body::to_bytes(body, MAX_SECRET_BYTES).await;
                let secret = secret.map_err(|_| bad_request("this is too long for a token"))?;
                let session = self.sessions.sign_in(&String::from_utf8_lossy(&secret)).await?;
                json_response(&request, json!({"session": session}).into())
            }
            ("DELETE", ["api", "session"]) => {
                self.sessions.sign_out(session);
                json_response(&request, json!({}).into())
            }
            (_, ["api", rest @ ..]) => {
                json_response(&request, self.call(self.sessions.find(session)?, &request, rest).await?)
            }
            _ => return Err(no_such_page()),
        })
    }

    async fn call(&self, viewer: Rc<Viewer>, request: &Parts, path: &[&str]) -> Result<Json> {
        let caller = viewer.caller().await?;
        let (client, key) = (&viewer.client, request.uri.to_string());
        match (request.method.as_str(), path) {
            ("GET", ["caller"]) => Ok(caller),
            ("GET", ["cluster"]) => Ok(self.feed.latest(&viewer).await?.page(query(request)?).into()),
            ("GET", ["results"]) => results::results(&viewer, &key, query(request)?).await,
            ("GET", ["compare"]) => results::comparison(&viewer, &key, query(request)?).await,
            ("GET", ["jobs", rest @ ..]) => {
                let read = async || match rest {
                    [] => jobs::list(client, query(request)?).await,
                    [id] => jobs::one(client, parse_target(id)?).await,
                    [id, "points"] => jobs::points(client, parse_target(id)?.job, query(request)?).await,
                    [id, "log"] => jobs::log(client, parse_target(id)?, query(request)?).await,
                    [id, "readings"] => jobs::readings(client, parse_target(id)?).await,
                    _ => Err(no_such_page()),
                };
                viewer.cache.get(&key, String::new(), read).await
            }
            ("POST", ["jobs", id, "downloads"]) => {
                let ticket = self.tickets.issue(&viewer, parse_target(id)?, query(request)?).await?;
                Ok(json!({"url": format!("/downloads/{ticket}")}).into())
            }
            ("POST", ["jobs", id, action]) => {
                let said = jobs::act(client, parse_target(id)?, action).await?.ok_or_else(no_such_page)?;
                viewer.cache.clear();
                Ok(json!({"message": said}).into())
            }
            _ => Err(no_such_page()),
        }
    }
}
