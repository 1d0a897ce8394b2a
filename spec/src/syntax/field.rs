//! A field whose value may differ from point to point.

use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::node::YamlNode;
use crate::syntax::params::Params;
use crate::syntax::template::Template;

#[derive(Clone, Debug)]
pub(crate) struct Field {
    pub name: String,
    pub span: Span,
    pub template: Template,
}

impl Field {
    pub fn new(name: &str, node: &YamlNode) -> Result<Field> {
        let template = Template::parse(node.text(&format!("`{name}`"))?)
            .map_err(|message| Diagnostic::new(node.span, message).focus("${").hint("write `$$` for a dollar sign"))?;
        Ok(Field { name: name.to_owned(), span: node.span, template })
    }

    pub fn optional(parent: &YamlNode, name: &str) -> Result<Option<Field>> {
        parent.get(name).map(|node| Field::new(name, node)).transpose()
    }

    pub fn expand(&self, params: &Params) -> Result<String> {
        self.template.expand(&|name| params.get(name)).map_err(|message| {
            Diagnostic::new(self.span, format!("in `{}`, {message}{}", self.name, params.clause()))
                .hint("set it in every case, or give it a default: `${name:-default}`")
        })
    }

    /// `parse` fails with a description of what it accepts.
    pub fn value<T>(&self, params: &Params, parse: impl Fn(&str) -> std::result::Result<T, String>) -> Result<T> {
        let text = self.expand(params)?;
        parse(&text).map_err(|wanted| {
            let clause = if self.template.names().is_empty() { String::new() } else { params.clause() };
            Diagnostic::new(self.span, format!("`{}` can't be `{text}`{clause}", self.name))
                .hint(format!("use {wanted}"))
        })
    }
}
