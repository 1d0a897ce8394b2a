//! The `server` field.

use crate::command::Command;
use crate::diagnostic::{Result, Span};
use crate::field::Field;
use crate::metric::compile_regex;
use crate::node::Node;
use crate::template::Template;
use crate::vocabulary::{self, names};

#[derive(Debug)]
pub struct Server {
    pub run: Command,
    pub reset: Option<Command>,
    pub ready: Option<Ready>,
    pub(crate) image: Option<Field>,
    pub(crate) ready_timeout: Option<Field>,
    /// Without it, each point gets a fresh server.
    pub(crate) per: Option<(Vec<String>, Span)>,
}

#[derive(Debug)]
pub enum Ready {
    Url(Template),
    Regex(String),
}

pub(crate) fn is_url(text: &str) -> bool {
    text.starts_with("http://") || text.starts_with("https://")
}

impl Server {
    pub fn is_shared(&self) -> bool {
        self.per.is_some()
    }

    pub(crate) fn parse(node: &Node) -> Result<Server> {
        node.only_keys("`server`", &names(&[vocabulary::SERVER]))?;
        let ready = |ready: &Node| match ready.text("`ready`")? {
            text if is_url(text) => Ok(Ready::Url(Field::new("ready", ready)?.template)),
            text => compile_regex(text, ready.span).map(|_| Ready::Regex(text.to_owned())),
        };
        let per = |per: &Node| {
            let items = per.items().iter().map(|item| Ok(item.text("an item of `per`")?.to_owned()));
            Ok((items.collect::<Result<_>>()?, per.span))
        };
        Ok(Server {
            run: Command::parse("`server.run`", node.require("`server`", "run")?)?,
            reset: node.get("reset").map(|reset| Command::parse("`server.reset`", reset)).transpose()?,
            ready: node.get("ready").map(ready).transpose()?,
            image: Field::optional(node, "image")?,
            ready_timeout: Field::optional(node, "ready_timeout")?,
            per: node.get("per").map(per).transpose()?,
        })
    }
}
