//! Berth's benchmarks: `cargo bench`, or `cargo bench -- NAME` for one. Each runs beside its baseline.

mod failover;
mod latency;
mod node;
mod samples;
mod scale;
mod sweep;

fn main() {
    let chosen: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    for (name, run) in [
        ("latency", latency::run as fn()),
        ("node", node::run),
        ("scale", scale::on_the_embedded_store),
        ("scale-etcd", scale::on_etcd),
        ("wide", scale::wide::run),
        ("web", scale::web::run),
        ("sweep", sweep::run),
        ("failover", failover::run),
    ] {
        if chosen.is_empty() || chosen.iter().any(|wanted| wanted == name) {
            run();
        }
    }
}
