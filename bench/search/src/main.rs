//! How many runs and how much GPU time Berth's search takes, and how near the best it ends.

mod modelled;
mod recorded;
mod replay;

fn main() {
    recorded::report();
    println!();
    modelled::report();
}
