//! The fields `server` and `servers`.

use crate::job::command::Command;
use crate::job::spec::{Spec, constants, entries, variables};
use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::field::Field;
use crate::syntax::fields::{self, names};
use crate::syntax::node::{Entry, YamlNode};
use crate::syntax::template::Template;
use regex::Regex;
use std::sync::LazyLock;

#[derive(Debug)]
pub struct Server {
    /// Each of `servers` has one, and `server` has none.
    pub name: Option<String>,
    pub run: Command,
    pub reset: Option<Command>,
    pub ready: Option<Ready>,
    pub after: Vec<String>,
    /// Where errors about it point.
    pub(crate) span: Span,
    pub(crate) after_span: Span,
    pub(crate) ready_span: Span,
    pub(crate) image: Option<Field>,
    pub(crate) ready_timeout: Option<Field>,
    pub(crate) gpus: Option<Field>,
    pub(crate) ports: Option<Field>,
    pub(crate) copies: Option<Field>,
    pub(crate) env: Box<[(Span, Field)]>,
    energy_metric: Option<String>,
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
    pub fn env(&self) -> impl Iterator<Item = (&str, &Template)> {
        self.env.iter().map(|(_, field)| (field.name.as_str(), &field.template))
    }

    /// Gives the variable that has the `host:port` of each of its copies.
    pub fn addresses_variable(&self) -> Option<String> {
        Some(format!("BERTH_{}_ADDRS", self.name.as_ref()?.to_ascii_uppercase()))
    }

    /// Gives the metric that has the energy of its GPUs, if it asks for any.
    pub fn energy_metric(&self) -> Option<&str> {
        self.energy_metric.as_deref()
    }

    /// Gives those that are worked out for each point.
    pub(crate) fn fields(&self) -> impl Iterator<Item = &Field> {
        [&self.image, &self.ready_timeout, &self.gpus, &self.ports, &self.copies].into_iter().flatten()
    }

    /// Gives `the server`, or ``the server `decode` ``.
    pub(crate) fn in_words(&self) -> String {
        self.name.as_ref().map_or("the server".to_owned(), |name| format!("the server `{name}`"))
    }

    /// Gives the one of `server`, or those of `servers` in their order.
    pub(crate) fn parse_all(root: &YamlNode) -> Result<Vec<Server>> {
        let named = entries(root, "servers")?;
        match (root.get("server"), root.get("servers")) {
            (Some(_), Some(servers)) => Err(Diagnostic::new(servers.span, "the job has both `server` and `servers`")
                .hint("give that one a name, and move it to `servers`")),
            (Some(node), None) => {
                node.only_keys("`server`", &names(&[fields::SERVER]))?;
                Ok(vec![Server::parse(None, node.span, node)?])
            }
            (None, _) => named.iter().map(Server::parse_named).collect(),
        }
    }

    fn parse_named(Entry { key, key_span, value }: &Entry) -> Result<Server> {
        value.only_keys(&format!("the server `{key}`"), &names(&[fields::SERVER, fields::NAMED_SERVER])).map_err(
            |error| match value.entries("") {
                Err(_) => error.hint("give each server a name, and its fields below that: `decode: {run: …}`"),
                Ok(_) => error,
            },
        )?;
        Server::parse(Some(key), *key_span, value)
    }

    fn parse(name: Option<&str>, span: Span, node: &YamlNode) -> Result<Server> {
        let path = name.map_or("server".to_owned(), |name| format!("servers.{name}"));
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
            name: name.map(str::to_owned),
            run: Command::parse(&format!("`{path}.run`"), node.require(&format!("`{path}`"), "run")?)?,
            reset: node.get("reset").map(|reset| Command::parse(&format!("`{path}.reset`"), reset)).transpose()?,
            after: constants(node, "after", |name| Ok(name.to_owned()))?,
            span,
            after_span: node.get("after").map_or(span, |after| after.span),
            gpus: Field::optional(node, "gpus")?,
            ports: Field::optional(node, "ports")?,
            copies: Field::optional(node, "copies")?,
            env: variables(node)?,
            energy_metric: name.zip(node.get("gpus")).map(|(name, _)| format!("{name}_energy_j")),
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
    /// Gives the one that `load` goes to, and beside which `run` runs.
    pub fn last_server(&self) -> Option<&Server> {
        self.servers.last()
    }

    pub fn has_server(&self) -> bool {
        !self.servers.is_empty()
    }

    pub fn has_named_servers(&self) -> bool {
        self.servers.iter().any(|server| server.name.is_some())
    }

    /// Whether points may use the same running servers.
    pub fn shares_servers(&self) -> bool {
        self.has_server() && self.servers.iter().all(|server| server.per.is_some())
    }

    /// Gives where `load` goes if it has no `url`, as a template.
    pub fn server_url(&self) -> Option<String> {
        let server = self.last_server()?;
        let own = |port: &str| format!("http://localhost:{port}");
        Some(match self.readiness(server)? {
            Ready::Url(url) => origin(&url.to_string()).to_owned(),
            Ready::Port(port) => own(&port.to_string()),
            Ready::Regex(_) => own(self.shown_port(server).as_deref().unwrap_or(OWN_PORT)),
        })
    }

    fn is_last(&self, server: &Server) -> bool {
        self.last_server().is_some_and(|last| last.name == server.name)
    }

    /// `ready`, or else the port that the job shows the server to listen on. With neither, it is ready at once.
    pub fn readiness(&self, server: &Server) -> Option<Ready> {
        if server.ready.is_some() {
            return server.ready.clone();
        }
        let gets_the_load = self.is_last(server) && self.load.as_ref().is_some_and(|load| load.url().is_none());
        let port = self.shown_port(server).or_else(|| gets_the_load.then(|| OWN_PORT.to_owned()))?;
        Template::parse(&port).ok().map(Ready::Port)
    }

    pub(crate) fn shown_port(&self, server: &Server) -> Option<String> {
        let command = server.run.words().join(" ");
        let url = self.load.as_ref().and_then(|load| load.url());
        let client = self.run.as_ref().map_or(url.unwrap_or_default().to_owned(), |run| run.words().join(" "));
        let is_in_env = self.env().chain(server.env()).any(|(_, value)| value.names().contains(&"BERTH_PORT"));
        let port = match FIXED_PORT.captures(&command) {
            _ if command.contains("BERTH_PORT") => OWN_PORT,
            Some(found) => found.get(1)?.as_str(),
            None if is_in_env => OWN_PORT,
            None if !self.is_last(server) => return None,
            None if CLIENT_OF_OWN_PORT.is_match(&client) => OWN_PORT,
            None => {
                let (host, port) = origin(url?).rsplit_once(':')?;
                (host.ends_with("localhost") || host.ends_with("127.0.0.1")).then_some(port)?
            }
        };
        Some(port.to_owned())
    }
}
