//! The jobs that wait for room, kept so that counting those ahead of one doesn't visit each.

use berth_model::{JobId, Owner};
use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

/// The lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    pub rank: Reverse<i32>,
    pub priority: Reverse<i32>,
}

const BITS: u64 = u128::BITS as u64;

/// For each user and class, a bit for each job's id.
#[derive(Default)]
pub struct Positions(BTreeMap<(Owner, Class), BTreeMap<u64, u128>>);

impl Positions {
    pub fn set(&mut self, user: &Owner, class: Class, JobId(id): JobId, waits: bool) {
        let key = (user.clone(), class);
        let words = self.0.entry(key.clone()).or_default();
        let word = words.entry(id / BITS).or_default();
        *word = *word & !(1 << (id % BITS)) | u128::from(waits) << (id % BITS);
        if *word == 0 {
            words.remove(&(id / BITS));
        }
        if words.is_empty() {
            self.0.remove(&key);
        }
    }

    /// `compare` says where a user's class stands against this job's. Among equals, the older job is ahead.
    pub fn count_ahead(&self, JobId(id): JobId, compare: impl Fn(&Owner, Class) -> Ordering) -> u32 {
        let count = |((user, class), words): (&(Owner, Class), &BTreeMap<u64, u128>)| match compare(user, *class) {
            Ordering::Less => words.values().map(|word| word.count_ones()).sum(),
            Ordering::Equal => {
                let own = words.get(&(id / BITS)).map_or(0, |word| word & ((1 << (id % BITS)) - 1));
                words.range(..id / BITS).map(|(_, word)| word.count_ones()).sum::<u32>() + own.count_ones()
            }
            Ordering::Greater => 0,
        };
        self.0.iter().map(count).sum()
    }
}

#[test]
fn jobs_are_counted_across_words_and_classes() {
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
