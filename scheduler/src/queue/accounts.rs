//! Fair share: what each user has had lately, holds now, and may hold.

use berth_model::{Charge, Owner};
use std::collections::BTreeMap;
use std::time::Duration;

const HALF_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Default)]
pub struct Accounts(BTreeMap<Owner, Account>);

#[derive(Default)]
struct Account {
    max_gpus: Option<u32>,
    held: Charge,
    /// These are GPU-seconds, decayed until `as_of`.
    used: f64,
    as_of: Duration,
}

/// Gives what is left of `gpu_seconds` after `age`.
pub fn decayed(gpu_seconds: f64, age: Duration) -> f64 {
    gpu_seconds * 0.5f64.powf(age.div_duration_f64(HALF_LIFE))
}

impl Account {
    /// What runs counts as it runs, so a user needn't wait for a long job to end before it weighs.
    fn used_at(&self, now: Duration) -> f64 {
        let age = now.saturating_sub(self.as_of);
        let mean_life = HALF_LIFE.as_secs_f64() / std::f64::consts::LN_2;
        decayed(self.used, age) + self.held.gpus() * mean_life * (1.0 - decayed(1.0, age))
    }
}

impl Accounts {
    /// An account must be up to date before what it holds is changed.
    fn up_to_date(&mut self, owner: &Owner, now: Duration) -> &mut Account {
        let account = self.0.entry(owner.clone()).or_default();
        account.used = account.used_at(now);
        account.as_of = now;
        account
    }

    pub fn set_cap(&mut self, owner: &Owner, max_gpus: Option<u32>, now: Duration) {
        self.up_to_date(owner, now).max_gpus = max_gpus;
    }

    pub fn charge(&mut self, owner: &Owner, gpu_seconds: f64, now: Duration) {
        let account = self.up_to_date(owner, now);
        account.used = (account.used + gpu_seconds).max(0.0);
    }

    pub fn hold(&mut self, owner: &Owner, gpus: Charge, now: Duration) {
        self.up_to_date(owner, now).held += gpus;
    }

    pub fn give_back(&mut self, owner: &Owner, gpus: Charge, now: Duration) {
        self.up_to_date(owner, now).held -= gpus;
    }

    pub fn owners(&self) -> impl Iterator<Item = &Owner> {
        self.0.keys()
    }

    pub fn held(&self, owner: &Owner) -> Charge {
        self.0.get(owner).map_or(Charge::NONE, |account| account.held)
    }

    pub fn cap(&self, owner: &Owner) -> Option<u32> {
        self.0.get(owner)?.max_gpus
    }

    /// Gives the owner's cap, if `more` GPUs would exceed it.
    pub fn exceeded_cap(&self, owner: &Owner, more: Charge) -> Option<u32> {
        self.cap(owner).filter(|most| self.held(owner) + more > Charge::whole(*most))
    }

    /// It is in GPU-milliseconds, and the lower goes first.
    pub fn share(&self, owner: &Owner, now: Duration) -> u64 {
        self.0.get(owner).map_or(0, |account| (account.used_at(now) * 1e3) as u64)
    }
}

#[test]
fn use_counts_while_it_goes_on_and_halves_in_a_week() {
    let mut accounts = Accounts::default();
    let second = Duration::from_secs(1);
    accounts.hold(&Owner::Admin, Charge::whole(2), Duration::ZERO);
    assert_eq!(accounts.share(&Owner::Admin, second), 1999);
    accounts.give_back(&Owner::Admin, Charge::whole(2), second);
    assert_eq!(accounts.share(&Owner::Admin, second + HALF_LIFE), 999);
}
