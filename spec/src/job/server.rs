//! The `server` field.

use crate::job::command::Command;
use crate::job::spec::Spec;
use crate::syntax::diagnostic::{Result, Span};
use crate::syntax::field::Field;
use crate::syntax::fields::{self, names};
use crate::syntax::node::YamlNode;
use crate::syntax::template::Template;
use regex::Regex;
use std::sync::LazyLock;

#[derive(Debug)]
pub struct Server {
    pub run: Command,
    pub reset: Option<Command>,
    pub ready: Option<Ready>,
    pub(crate) ready_span: Span,
    pub(crate) image: Option<Field>,
    pub(crate) ready_timeout: Option<Field>,
    /// Without it, each point gets a fresh server.
    pub(crate) per: Option<(Vec<String>, Span)>,
}

#[derive(Clone, Debug)]
pub enum Ready {
    Url(Template),
    Regex(String),
    /// The port is open, and doesn't answer `GET /health` with a 5xx status.
    Port(Template),
}

pub(crate) const OWN_PORT: &str = "$BERTH_PORT";

/// What `ready` is, unless it is a regex.
pub(crate) fn is_address(text: &str) -> bool {
    text.starts_with("http://") || text.starts_with("https://") || is_path(text)
}

fn is_path(text: &str) -> bool {
    let is_in_a_url = |c: char| c.is_ascii_alphanumeric() || "/-_.~?=&%:${}".contains(c);
    text.starts_with('/') && !text.ends_with('$') && text.chars().all(is_in_a_url)
}

impl Server {
    pub fn is_shared(&self) -> bool {
        self.per.is_some()
    }

    pub(crate) fn parse(node: &YamlNode) -> Result<Server> {
        node.only_keys("`server`", &names(&[fields::SERVER]))?;
        let ready = |ready: &YamlNode| -> Result<Ready> {
            match ready.text("`ready`")? {
                OWN_PORT => Ok(Ready::Port(Field::new("ready", ready)?.template)),
                path if is_path(path) => {
                    let url = YamlNode::text_at(ready.span, format!("http://localhost:{OWN_PORT}{path}"));
                    Ok(Ready::Url(Field::new("ready", &url)?.template))
                }
                text if is_address(text) => Ok(Ready::Url(Field::new("ready", ready)?.template)),
                text => Ok(Ready::Regex(text.to_owned())),
            }
        };
        let per = |per: &YamlNode| {
            let items = per.items().iter().map(|item| Ok(item.text("an item of `per`")?.to_owned()));
            Ok((items.collect::<Result<_>>()?, per.span))
        };
        Ok(Server {
            run: Command::parse("`server.run`", node.require("`server`", "run")?)?,
            reset: node.get("reset").map(|reset| Command::parse("`server.reset`", reset)).transpose()?,
            ready: node.get("ready").map(ready).transpose()?,
            ready_span: node.get("ready").map_or(node.span, |ready| ready.span),
            image: Field::optional(node, "image")?,
            ready_timeout: Field::optional(node, "ready_timeout")?,
            per: node.get("per").map(per).transpose()?,
        })
    }
}

static FIXED_PORT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"--port[= ]+["']?([0-9]{2,5})\b"#).expect("the pattern is constant"));
static CLIENT_OF_OWN_PORT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?:[:/]|--port[= ]+)"?\$\{?BERTH_PORT\b"#).expect("the pattern is constant"));

/// Gives the scheme and the host of a URL, with its port.
fn origin(url: &str) -> &str {
    let host = url.find("://").map_or(0, |at| at + "://".len());
    &url[..url[host..].find('/').map_or(url.len(), |at| host + at)]
}

impl Spec {
    /// Gives where `load` goes if it has no `url`, as a template.
    pub fn server_url(&self) -> Option<String> {
        let own = |port: &str| format!("http://localhost:{port}");
        Some(match self.readiness()? {
            Ready::Url(url) => origin(&url.to_string()).to_owned(),
            Ready::Port(port) => own(&port.to_string()),
            Ready::Regex(_) => own(self.shown_port().as_deref().unwrap_or(OWN_PORT)),
        })
    }

    /// `ready`, or else the port that the job shows its server to listen on. With neither, it is ready at once.
    pub fn readiness(&self) -> Option<Ready> {
        let server = self.server.as_ref()?;
        if server.ready.is_some() {
            return server.ready.clone();
        }
        let port = self.shown_port().or_else(|| self.load.as_ref()?.url().is_none().then(|| OWN_PORT.to_owned()))?;
        Template::parse(&port).ok().map(Ready::Port)
    }

    pub(crate) fn shown_port(&self) -> Option<String> {
        let command = self.server.as_ref()?.run.words().join(" ");
        let url = self.load.as_ref().and_then(|load| load.url());
        let client = self.run.as_ref().map_or(url.unwrap_or_default().to_owned(), |run| run.words().join(" "));
        let is_in_env = self.env().any(|(_, value)| value.names().contains(&"BERTH_PORT"));
        let port = match FIXED_PORT.captures(&command) {
            _ if command.contains("BERTH_PORT") => OWN_PORT,
            Some(found) => found.get(1)?.as_str(),
            None if is_in_env || CLIENT_OF_OWN_PORT.is_match(&client) => OWN_PORT,
            None => {
                let (host, port) = origin(url?).rsplit_once(':')?;
                (host.ends_with("localhost") || host.ends_with("127.0.0.1")).then_some(port)?
            }
        };
        Some(port.to_owned())
    }
}
