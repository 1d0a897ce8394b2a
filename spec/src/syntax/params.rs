//! One point's parameters.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

/// Names and values as they were written, in the sweep's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Params(Vec<(Arc<str>, Arc<str>)>);

impl Params {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| &**key == name).map(|(_, value)| &**value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn push(&mut self, name: Arc<str>, value: Arc<str>) {
        self.0.push((name, value));
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) {
        match self.0.iter_mut().find(|(key, _)| &**key == name) {
            Some((_, old)) => *old = value.into(),
            None => self.push(name.into(), value.into()),
        }
    }

    /// Equal for two points if they agree on `names`. It is a digest, so that a key for each point stays small.
    pub(crate) fn key<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> u128 {
        let mut hasher = DefaultHasher::new();
        for name in names {
            self.get(name).hash(&mut hasher);
        }
        let high = hasher.finish();
        hasher.write_u8(0);
        u128::from(high) << 64 | u128::from(hasher.finish())
    }

    /// ` where a=1 b=2`, to end a message with; nothing for a job without parameters.
    pub(crate) fn clause(&self) -> String {
        if self.is_empty() { String::new() } else { format!(" where {self}") }
    }
}

impl<N: Into<Arc<str>>, V: Into<Arc<str>>> FromIterator<(N, V)> for Params {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Params(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl fmt::Display for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<String> = self.iter().map(|(name, value)| format!("{name}={value}")).collect();
        f.write_str(&pairs.join(" "))
    }
}
