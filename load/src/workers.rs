//! Threads that each carry many streams. A further one starts only when the others are full, since one wakes up least.

use crate::endpoint::Endpoint;
use crate::error::Failure;
use crate::events::Reply;
use crate::exchange::Client;
use crate::prompts::Prompt;
use berth_spec::load::{Api, Settings};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::{LocalSet, spawn_local};

const STREAMS_OF_A_WORKER: usize = 256;

pub struct Order {
    pub number: u32,
    pub prompt: Prompt,
    /// It is there if the load has a schedule.
    pub due: Option<Instant>,
    /// From then on, only the generator itself has held the request back.
    pub released: Instant,
}

pub struct Finished {
    pub order: Order,
    pub sent: Instant,
    pub ended: Instant,
    pub result: Result<Reply, Failure>,
    worker: usize,
}

struct Worker {
    orders: UnboundedSender<Order>,
    streams: usize,
}

#[derive(Clone)]
struct Shared {
    endpoint: Arc<Endpoint>,
    api: Api,
    timeout: Duration,
    results: Sender<Finished>,
}

pub struct Workers {
    shared: Shared,
    all: Vec<Worker>,
    most: usize,
    results: Receiver<Finished>,
}

async fn work(worker: usize, shared: Shared, mut orders: UnboundedReceiver<Order>) {
    let client = Rc::new(Client::new(shared.endpoint));
    while let Some(mut order) = orders.recv().await {
        let (client, results) = (client.clone(), shared.results.clone());
        spawn_local(async move {
            let sent = Instant::now();
            let result = client.stream(shared.api, std::mem::take(&mut order.prompt.body), shared.timeout).await;
            let _ = results.send(Finished { order, sent, ended: Instant::now(), result, worker });
        });
        // The request goes out before the next is begun, so that none waits with its clock running.
        tokio::task::yield_now().await;
    }
}

impl Workers {
    pub fn new(endpoint: Arc<Endpoint>, settings: &Settings) -> io::Result<Workers> {
        let (sender, results) = channel();
        let shared = Shared { endpoint, api: settings.api, timeout: settings.request_timeout, results: sender };
        // The server's own process needs cores too.
        let most = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        let mut workers = Workers { shared, all: Vec::new(), most, results };
        workers.add().map(|()| workers)
    }

    fn add(&mut self) -> io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (orders, inbox) = unbounded_channel();
        let (worker, shared) = (self.all.len(), self.shared.clone());
        std::thread::Builder::new().spawn(move || LocalSet::new().block_on(&runtime, work(worker, shared, inbox)))?;
        self.all.push(Worker { orders, streams: 0 });
        Ok(())
    }

    pub fn in_flight(&self) -> usize {
        self.all.iter().map(|worker| worker.streams).sum()
    }

    pub fn send(&mut self, order: Order) -> io::Result<()> {
        if self.in_flight() >= self.all.len() * STREAMS_OF_A_WORKER && self.all.len() < self.most {
            self.add()?;
        }
        if let Some(worker) = self.all.iter_mut().min_by_key(|worker| worker.streams) {
            worker.streams += 1;
            worker.orders.send(order).map_err(|_| io::Error::other("one of its threads has ended"))?;
        }
        Ok(())
    }

    /// Waits for a request to end, but not past `deadline`.
    pub fn next(&mut self, deadline: Option<Instant>) -> Option<Finished> {
        let finished = match deadline {
            Some(deadline) => self.results.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()?,
            None => self.results.recv().ok()?,
        };
        self.all[finished.worker].streams -= 1;
        Some(finished)
    }
}
