//! A job file as a tree of text. Scalars keep their spelling: `5.00`, `010` and `no` are not interpreted.

use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::rows::Rows;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct YamlNode {
    pub span: Span,
    pub kind: Kind,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Kind {
    #[default]
    Empty,
    Text(String),
    List(Vec<YamlNode>),
    Map(Vec<Entry>),
    /// Several items of a list within `sweep`.
    Rows(Box<Rows>),
    /// Within [`Rows`], the text that each row has in this column.
    Cell(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub key: String,
    pub key_span: Span,
    pub value: YamlNode,
}

impl YamlNode {
    pub fn text_at(span: Span, text: impl Into<String>) -> YamlNode {
        YamlNode { span, kind: Kind::Text(text.into()) }
    }

    pub fn text(&self, what: &str) -> Result<&str> {
        match &self.kind {
            Kind::Text(text) if text.contains('\0') => Err(Diagnostic::new(self.span, format!("{what} has a NUL"))
                .hint("remove it: no variable, path or argument can hold one")),
            Kind::Text(text) => Ok(text),
            Kind::Map(_) => Err(self.wrong_kind(what, "one value").hint("quote text that has `: ` or starts with `{`")),
            _ => Err(self.wrong_kind(what, "one value")),
        }
    }

    pub fn entries(&self, what: &str) -> Result<&[Entry]> {
        match &self.kind {
            Kind::Map(entries) => Ok(entries),
            _ => Err(self.wrong_kind(what, "a mapping").hint("write `key: value`, with a space after the colon")),
        }
    }

    /// The items of a list; anything else counts as a list of one.
    pub fn items(&self) -> &[YamlNode] {
        match &self.kind {
            Kind::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn items_mut(&mut self) -> &mut [YamlNode] {
        match self.kind {
            Kind::List(ref mut items) => items,
            _ => std::slice::from_mut(self),
        }
    }

    fn wrong_kind(&self, what: &str, wanted: &str) -> Diagnostic {
        let found = match self.kind {
            Kind::Empty => "is empty",
            Kind::Text(_) | Kind::Cell(_) => "is one value",
            Kind::List(_) | Kind::Rows(_) => "is a list",
            Kind::Map(_) => "is a mapping",
        };
        Diagnostic::new(self.span, format!("{what} must be {wanted}, but {found}")).hint(format!("give it {wanted}"))
    }

    pub fn get(&self, key: &str) -> Option<&YamlNode> {
        let Kind::Map(entries) = &self.kind else { return None };
        entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut YamlNode> {
        let Kind::Map(entries) = &mut self.kind else { return None };
        entries.iter_mut().find(|entry| entry.key == key).map(|entry| &mut entry.value)
    }

    /// Replaces or appends an entry. A node that is no mapping stays as it is, for the parser to report.
    pub fn set(&mut self, key: &str, key_span: Span, value: YamlNode) {
        match (self.get_mut(key), value) {
            (Some(old), value) => *old = value,
            (None, value) => {
                if let Kind::Map(entries) = &mut self.kind {
                    entries.push(Entry { key: key.to_owned(), key_span, value });
                }
            }
        }
    }

    /// Refuses a mapping with a key that isn't in `known`.
    pub fn only_keys(&self, what: &str, known: &[&str]) -> Result<()> {
        match self.entries(what)?.iter().find(|entry| !known.contains(&entry.key.as_str())) {
            Some(entry) if matches!(entry.value.kind, Kind::Empty) && entry.key.ends_with(')') => Err(Diagnostic::new(
                entry.key_span,
                format!("the comma before `{}` ends the value in {what}", entry.key),
            )
            .hint("within `{…}`, put a value that has a comma in single quotes")),
            Some(entry) => Err(Diagnostic::new(entry.key_span, format!("unknown field `{}` in {what}", entry.key))
                .suggesting(&entry.key, known.iter().copied())),
            None => Ok(()),
        }
    }

    pub fn require(&self, what: &str, key: &str) -> Result<&YamlNode> {
        let missing = || Diagnostic::new(self.span, format!("{what} has no `{key}`")).hint(format!("add `{key}:`"));
        self.get(key).ok_or_else(missing)
    }

    /// For packed items, what they have in common. Any other node is itself.
    pub fn common_mut(&mut self) -> &mut YamlNode {
        match self.kind {
            Kind::Rows(ref mut rows) => &mut rows.item,
            _ => self,
        }
    }

    /// What a copy takes in memory, and how deep its collections nest.
    pub fn measure(&self) -> (usize, usize) {
        let add =
            |(bytes, height): (usize, usize), (more, below): (usize, usize)| (bytes + more, height.max(below + 1));
        let own = size_of::<Entry>();
        match &self.kind {
            Kind::Empty | Kind::Cell(_) => (own, 0),
            Kind::Text(text) => (own + text.len(), 0),
            Kind::Rows(rows) => rows.item.measure(),
            Kind::List(items) => items.iter().map(YamlNode::measure).fold((own, 1), add),
            Kind::Map(entries) => {
                let keys: usize = entries.iter().map(|entry| entry.key.len()).sum();
                entries.iter().map(|entry| entry.value.measure()).fold((own + keys, 1), add)
            }
        }
    }
}
