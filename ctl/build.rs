//! Links `ctl` at a fixed address. Otherwise the loader patches 100,000 pointers in each of Berth's processes, which
//! takes each of them milliseconds and over a MiB of its own.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
