//! A number of GPUs, which with shares needn't be whole.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, SubAssign};

const PARTS: u64 = 1_000_000;

/// It counts in millionths, so that what is added up can be taken off again exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Charge(u64);

impl Charge {
    pub const NONE: Charge = Charge(0);

    pub fn whole(gpus: u32) -> Charge {
        Charge(u64::from(gpus) * PARTS)
    }

    /// It is rounded down, so that the shares which fill a card come to no more than one GPU.
    pub fn share(mib: u64, card_mib: u64) -> Charge {
        Charge((mib.saturating_mul(PARTS) / card_mib.max(1)).clamp(1, PARTS))
    }

    pub fn gpus(self) -> f64 {
        self.0 as f64 / PARTS as f64
    }

    /// Gives `1 GPU`, `2 GPUs` or `0.125 GPUs`.
    pub fn with_noun(self) -> String {
        format!("{self} GPU{}", if self.0 == PARTS { "" } else { "s" })
    }
}

impl fmt::Display for Charge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.0.div_ceil(1000) as f64 / 1e3).fmt(f)
    }
}

impl Add for Charge {
    type Output = Charge;

    fn add(self, other: Charge) -> Charge {
        Charge(self.0 + other.0)
    }
}

impl AddAssign for Charge {
    fn add_assign(&mut self, other: Charge) {
        self.0 += other.0;
    }
}

impl SubAssign for Charge {
    fn sub_assign(&mut self, other: Charge) {
        self.0 -= other.0;
    }
}

impl Sum for Charge {
    fn sum<I: Iterator<Item = Charge>>(parts: I) -> Charge {
        parts.fold(Charge::NONE, Add::add)
    }
}

#[test]
fn the_shares_that_fill_a_card_are_within_one_gpu() {
    assert!([Charge::share(10, 30); 3].into_iter().sum::<Charge>() <= Charge::whole(1));
    assert_eq!([Charge::share(10, 80), Charge::whole(1)].map(Charge::with_noun), ["0.125 GPUs", "1 GPU"]);
}
