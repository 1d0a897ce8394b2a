//! The jobs that wait for room, kept so that counting those ahead of one doesn't visit each.

use berth_model::{JobId, Owner};
use roaring::RoaringTreemap;
use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

/// The lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    pub rank: Reverse<i32>,
    pub priority: Reverse<i32>,
}

/// It holds the jobs' ids for each user and class.
#[derive(Default)]
pub struct Positions(BTreeMap<(Owner, Class), RoaringTreemap>);

impl Positions {
    pub fn set(&mut self, user: &Owner, class: Class, JobId(id): JobId, waits: bool) {
        let key = (user.clone(), class);
        if waits {
            self.0.entry(key).or_default().insert(id);
        } else if let Some(ids) = self.0.get_mut(&key) {
            ids.remove(id);
            if ids.is_empty() {
                self.0.remove(&key);
            }
        }
    }

    /// `compare` says where a user's class stands against this job's. Among equals, the older job is ahead.
    pub fn count_ahead(&self, JobId(id): JobId, compare: impl Fn(&Owner, Class) -> Ordering) -> u32 {
        let count = |((user, class), ids): (&(Owner, Class), &RoaringTreemap)| match compare(user, *class) {
            Ordering::Less => ids.len(),
            Ordering::Equal => ids.rank(id) - u64::from(ids.contains(id)),
            Ordering::Greater => 0,
        };
        self.0.iter().map(count).sum::<u64>() as u32
    }
}

#[test]
fn jobs_are_counted_within_and_across_classes() {
    let mut positions = Positions::default();
    let class = |id: u64| Class { rank: Reverse(0), priority: Reverse(i32::from(id.is_multiple_of(100))) };
    for (ids, waits) in [(1..=1000, true), (1..=128, false)] {
        for id in ids {
            positions.set(&Owner::Admin, class(id), JobId(id), waits);
        }
    }
    let ahead = |id| positions.count_ahead(JobId(id), |_, other| other.cmp(&class(id)));
    assert_eq!([200, 1000, 129, 256, 999].map(ahead), [0, 8, 9, 9 + 126, 871]);
}
