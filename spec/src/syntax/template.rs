//! Text with `$name`, `${name}`, `${name:-default}` and `$$`.

use std::fmt;

const MAX_NESTING: usize = 32;
/// The kernel's limit on one variable or argument. It also stops entries that double each other.
pub(crate) const MAX_VALUE_BYTES: usize = 128 << 10;
/// All that is expanded for one point. The kernel takes twice this, which leaves room for inherited variables.
pub const MAX_POINT_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Template(pub(crate) Vec<Part>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Part {
    Text(String),
    Name { name: String, default: Option<Template> },
}

pub(crate) fn is_name(text: &str) -> bool {
    !text.is_empty() && name_length(text) == text.len()
}

/// The length of the variable name that `text` starts with.
pub(crate) fn name_length(text: &str) -> usize {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        return 0;
    }
    text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len())
}

impl Template {
    pub fn parse(mut text: &str) -> Result<Template, String> {
        Self::parse_until_brace(&mut text, 0)
    }

    pub fn literal(text: &str) -> Template {
        Template(vec![Part::Text(text.to_owned())])
    }

    fn parse_until_brace(rest: &mut &str, depth: usize) -> Result<Template, String> {
        let mut parts = Vec::new();
        loop {
            let end = rest.find(|c| c == '$' || (c == '}' && depth > 0)).unwrap_or(rest.len());
            if end > 0 {
                parts.push(Part::Text(rest[..end].to_owned()));
            }
            *rest = &rest[end..];
            let Some(after) = rest.strip_prefix('$') else {
                parts.shrink_to_fit();
                return Ok(Template(parts));
            };
            if let Some(braced) = after.strip_prefix('{') {
                *rest = braced;
                parts.push(Self::parse_braced(rest, depth)?);
            } else if let length @ 1.. = name_length(after) {
                parts.push(Part::Name { name: after[..length].to_owned(), default: None });
                *rest = &after[length..];
            } else {
                parts.push(Part::Text("$".to_owned()));
                *rest = after.strip_prefix('$').unwrap_or(after);
            }
        }
    }

    fn parse_braced(rest: &mut &str, depth: usize) -> Result<Part, String> {
        let (name, after) = rest.split_at(name_length(rest));
        *rest = after;
        let default = match after.strip_prefix(":-") {
            Some(_) if depth >= MAX_NESTING => return Err(format!("defaults nest deeper than {MAX_NESTING}")),
            Some(default) => {
                *rest = default;
                Some(Self::parse_until_brace(rest, depth + 1)?)
            }
            None => None,
        };
        match rest.strip_prefix('}') {
            Some(after) if !name.is_empty() => *rest = after,
            _ => return Err("`${` must be followed by `name}` or `name:-default}`".to_owned()),
        }
        Ok(Part::Name { name: name.to_owned(), default })
    }

    /// Every name, those in defaults too.
    pub fn names(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for part in &self.0 {
            if let Part::Name { name, default } = part {
                names.push(name.as_str());
                names.extend(default.iter().flat_map(Template::names));
            }
        }
        names
    }

    /// The most bytes that it can expand to, given the most that each name can.
    pub(crate) fn longest(&self, of_name: &impl Fn(&str) -> usize) -> usize {
        let of_part = |part: &Part| match part {
            Part::Text(text) => text.len(),
            Part::Name { name, default } => of_name(name).max(default.as_ref().map_or(0, |it| it.longest(of_name))),
        };
        self.0.iter().map(of_part).sum()
    }

    /// As in the shell, a default also replaces an empty value.
    pub fn expand<S: AsRef<str>>(&self, lookup: &impl Fn(&str) -> Option<S>) -> Result<String, String> {
        let mut text = String::new();
        for part in &self.0 {
            match part {
                Part::Text(literal) => text.push_str(literal),
                Part::Name { name, default } => match (lookup(name), default) {
                    (Some(value), None) => text.push_str(value.as_ref()),
                    (Some(value), _) if !value.as_ref().is_empty() => text.push_str(value.as_ref()),
                    (_, Some(default)) => text.push_str(&default.expand(lookup)?),
                    (None, None) => return Err(format!("`${name}` has no value")),
                },
            }
            if text.len() > MAX_VALUE_BYTES {
                return Err("the value is longer than the limit of 128 KiB".to_owned());
            }
        }
        Ok(text)
    }
}

/// Writes text that parses back to the same meaning.
impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|part| match part {
            Part::Text(text) => f.write_str(&text.replace('$', "$$")),
            Part::Name { name, default: None } => write!(f, "${{{name}}}"),
            Part::Name { name, default: Some(default) } => write!(f, "${{{name}:-{default}}}"),
        })
    }
}
