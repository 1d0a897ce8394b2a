//! A store that commits in parts, as etcd does, and whose calls may fail before, after, or long before they land.

use crate::Tally;
use anyhow::{Result, bail, ensure};
use berth_controller::kv::{Store, Term, Unit, Write};
use berth_controller::records::LIVE;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

pub struct SimulatedStore(Arc<Mutex<State>>);

struct SimulatedTerm {
    state: Arc<Mutex<State>>,
    number: u64,
    writes_per_unit: usize,
}

struct State {
    random: fastrand::Rng,
    is_stormy: bool,
    records: BTreeMap<String, Bytes>,
    term: u64,
    /// Sent in that term, and given up on.
    on_its_way: Option<(u64, Vec<Unit>)>,
    writes: Vec<Write>,
    tally: Tally,
}

pub fn poll<F: Future + ?Sized>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// With nothing else happening in between.
pub fn at_once<T>(future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    loop {
        if let Poll::Ready(result) = poll(future.as_mut()) {
            return result;
        }
    }
}

/// Lets the rest of the world go on.
async fn travel() {
    let mut has_waited = false;
    let poll = |context: &mut std::task::Context| {
        // A stream that buffers futures polls only those that are woken.
        context.waker().wake_by_ref();
        if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending }
    };
    std::future::poll_fn(poll).await
}

impl State {
    fn fault(&mut self, times: u32) -> bool {
        self.is_stormy && self.random.u32(..times) == 0
    }

    fn land(&mut self, units: Vec<Unit>) {
        for (key, value) in units.into_iter().flatten() {
            self.writes.push((key.clone(), value.clone()));
            match value {
                Some(value) => self.records.insert(key, value),
                None => self.records.remove(&key),
            };
        }
    }
}

impl SimulatedStore {
    pub fn new(random: fastrand::Rng) -> SimulatedStore {
        let (records, writes, tally) = Default::default();
        SimulatedStore(Arc::new(Mutex::new(State {
            random,
            is_stormy: true,
            records,
            term: 0,
            on_its_way: None,
            writes,
            tally,
        })))
    }

    pub fn tick(&self) {
        let state = &mut *self.0.lock().unwrap();
        let arrives = state.random.u32(..8) == 0;
        if let Some((_, units)) = state.on_its_way.take_if(|_| arrives).filter(|(term, _)| *term == state.term) {
            *state.tally.entry("commits that landed late").or_default() += 1;
            state.land(units);
        }
    }

    pub fn calm_down(&self) {
        self.0.lock().unwrap().is_stormy = false;
    }

    pub fn term(&self) -> u64 {
        self.0.lock().unwrap().term
    }

    pub fn take_writes(&self) -> Vec<Write> {
        std::mem::take(&mut self.0.lock().unwrap().writes)
    }

    pub fn has_live_jobs(&self) -> bool {
        self.0.lock().unwrap().records.keys().any(|key| key.starts_with(LIVE))
    }

    pub fn tally(&self) -> Tally {
        self.0.lock().unwrap().tally.clone()
    }
}

#[tonic::async_trait]
impl Store for SimulatedStore {
    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        Ok(self.scan(key, "", 1).await?.into_iter().find(|(rest, _)| rest.is_empty()).map(|(_, value)| value))
    }

    async fn scan(&self, prefix: &str, from: &str, limit: usize) -> Result<Vec<(String, Bytes)>> {
        travel().await;
        let mut state = self.0.lock().unwrap();
        ensure!(!state.fault(300), "a read failed");
        let entries = state.records.range(format!("{prefix}{from}")..).take(limit);
        Ok(entries.map_while(|(key, value)| Some((key.strip_prefix(prefix)?.to_owned(), value.clone()))).collect())
    }

    async fn snapshot(&self, entries: tokio::sync::mpsc::Sender<(String, Bytes)>) -> Result<()> {
        for entry in self.scan("", "", usize::MAX).await? {
            entries.send(entry).await?;
        }
        Ok(())
    }

    /// It wins at once, so the last leader may still believe that it leads.
    async fn lead(&self, _: &(dyn for<'a> Fn(&'a str) + Sync)) -> Result<Box<dyn Term>> {
        let mut state = self.0.lock().unwrap();
        state.term += 1;
        // With few, a commit can break off between almost any two changes.
        let writes_per_unit = [1, 3, 32][state.random.usize(..3)];
        Ok(Box::new(SimulatedTerm { state: self.0.clone(), number: state.term, writes_per_unit }))
    }
}

#[tonic::async_trait]
impl Term for SimulatedTerm {
    async fn commit(&mut self, mut units: Vec<Unit>) -> Result<()> {
        while !units.is_empty() {
            travel().await;
            let state = &mut *self.state.lock().unwrap();
            ensure!(state.term == self.number, "deposed");
            let rest = units.split_off(state.random.usize(1..=units.len() * 2).min(units.len()));
            let part = std::mem::replace(&mut units, rest);
            if state.fault(150) {
                state.on_its_way = Some((self.number, part));
                bail!("no answer");
            }
            state.land(part);
            if state.fault(if units.is_empty() { 150 } else { 20 }) {
                *state.tally.entry("commits that failed in part").or_default() += u64::from(!units.is_empty());
                bail!("the answer was lost");
            }
        }
        travel().await;
        Ok(())
    }

    async fn confirm(&mut self) -> Result<()> {
        travel().await;
        ensure!(self.state.lock().unwrap().term == self.number, "deposed");
        travel().await;
        Ok(())
    }

    fn writes_per_unit(&self) -> usize {
        self.writes_per_unit
    }

    async fn lost(&self) {
        std::future::pending().await
    }
}
