//! One try at sending a message. No cause quotes the URL or the answer, since either may hold a secret.

use super::message::Message;
use anyhow::{Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use berth_model::text::timestamp;
use berth_proto::store::v1::DestinationSecrets;
use berth_proto::store::v1::destination_record::Kind;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{RequestBuilder, StatusCode, Url, redirect};
use ring::hmac;
use serde_json::{Value, json};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(15);

pub struct Sender {
    kind: Kind,
    url: Url,
    signing_key: hmac::Key,
    http: reqwest::Client,
}

pub struct Failure {
    pub cause: String,
    /// Whether the fault lies with this message, so that sending it again is no use.
    pub is_final: bool,
    pub retry_after: Duration,
}

impl Sender {
    pub fn new(kind: Kind, secrets: DestinationSecrets) -> Result<Sender> {
        berth_client::choose_tls_provider();
        let mut url = Url::parse(&secrets.url)?;
        if kind == Kind::Discord {
            // Otherwise it reports success for a message that it drops.
            url.query_pairs_mut().append_pair("wait", "true");
        }
        let mut http = reqwest::Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none());
        if url.scheme() == "http" {
            http = http.tls_certs_only([]);
        }
        let http =
            http.build().map_err(|_| anyhow!("it has no CA certificates: install them, or set SSL_CERT_FILE"))?;
        Ok(Sender { kind, url, signing_key: hmac::Key::new(hmac::HMAC_SHA256, &secrets.signing_key), http })
    }

    fn request(&self, id: &str, Message { kind, time_ms, text, data }: &Message) -> RequestBuilder {
        let post = self.http.post(self.url.clone());
        let with_json =
            |post: RequestBuilder, body: Value| post.header(CONTENT_TYPE, "application/json").body(body.to_string());
        match self.kind {
            Kind::Slack => with_json(post, json!({"text": text, "mrkdwn": false, "unfurl_links": false})),
            Kind::Discord => with_json(post, json!({"content": text, "allowed_mentions": {"parse": []}})),
            Kind::Ntfy => post.header("Title", "Berth").body(text.clone()),
            Kind::Webhook => {
                let body = json!({"type": kind, "timestamp": timestamp(*time_ms), "text": text, "data": data});
                let now_s = berth_host::unix_time_ms() / 1000;
                let signature = hmac::sign(&self.signing_key, format!("{id}.{now_s}.{body}").as_bytes());
                let post = post.header("webhook-id", id).header("webhook-timestamp", now_s);
                with_json(post.header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature))), body)
            }
        }
    }

    pub async fn send(&self, id: &str, message: &Message) -> Result<(), Failure> {
        let response = self.request(id, message).send().await.map_err(|error| {
            let cause = if error.is_timeout() {
                format!("it didn't answer within {} s", TIMEOUT.as_secs())
            } else if error.is_connect() {
                "it can't be reached, or its certificate isn't trusted".to_owned()
            } else {
                "the connection broke off".to_owned()
            };
            Failure { cause, is_final: false, retry_after: Duration::ZERO }
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Err(Failure {
            cause: format!(
                "it answered {status}{}",
                if status.is_redirection() { ", which isn't followed" } else { "" }
            ),
            is_final: matches!(
                status,
                StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE | StatusCode::UNPROCESSABLE_ENTITY
            ),
            retry_after: Duration::from_secs(seconds.unwrap_or(0)),
        })
    }
}
