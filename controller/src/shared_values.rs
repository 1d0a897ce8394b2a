//! Lets all who need a value at the same time hold one copy of it.

use parking_lot::Mutex;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

/// Keeps nothing alive: a value goes with its last holder.
pub(crate) struct SharedValues<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for SharedValues<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V> SharedValues<K, V> {
    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        self.0.lock().get(key)?.upgrade()
    }

    /// Runs `work` if nobody holds the value, and lets nobody take it meanwhile.
    pub fn while_absent<T>(&self, key: &K, work: impl FnOnce() -> T) -> Option<T> {
        let values = self.0.lock();
        values.get(key).is_none_or(|value| value.strong_count() == 0).then(work)
    }

    /// The value that is in use under `key`, or else a new one.
    pub fn share(&self, key: K, new: impl FnOnce() -> Arc<V>) -> Arc<V> {
        let mut values = self.0.lock();
        if values.len() == values.capacity() {
            values.retain(|_, value| value.strong_count() > 0);
        }
        let value = values.get(&key).and_then(Weak::upgrade).unwrap_or_else(new);
        values.insert(key, Arc::downgrade(&value));
        value
    }
}
