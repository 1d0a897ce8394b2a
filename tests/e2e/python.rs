//! The wheel, and its module.

use crate::assert_has;
use berth_tests::{Shell, binary, has_program, installed, repository};

/// To maturin it is cargo, but that it builds nothing: that would take minutes, and replace the other tests' binary.
const CARGO: &str = r#"#!/bin/bash
[ "$1" = rustc ] || exec "$REAL_CARGO" "$@"
cat <<END
{"reason": "compiler-artifact", "package_id": "$("$REAL_CARGO" pkgid --package berth)", "manifest_path": "ctl/Cargo.toml", \
"target": {"name": "ctl", "kind": ["bin"], "crate_types": ["bin"], "src_path": "ctl/src/main.rs"}, "features": [], "fresh": true, \
"profile": {"opt_level": "0", "debug_assertions": true, "overflow_checks": true, "test": false}, "filenames": ["$CTL"], "executable": "$CTL"}
END"#;

#[test]
fn the_wheel_runs_the_quickstart_and_the_examples_in_a_fresh_environment_without_rust() {
    let Some(maturin) = installed("python/bin/maturin").filter(|_| has_program("strip")) else { return };
    let mut shell = Shell::default();
    shell.write("cargo", CARGO);
    shell.ok(&format!("strip -o ctl {}", binary().display()));
    let mut build = std::process::Command::new(&maturin);
    build.args(["build", "--compression-method", "stored", "--out"]).arg(shell.path("")).current_dir(repository());
    build.env("REAL_CARGO", env!("CARGO")).env("CARGO", shell.path("cargo")).env("CTL", shell.path("ctl"));
    let built = build.output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));

    shell.export("PATH", "/usr/bin:/bin");
    shell.export("SOURCE", repository().display());
    // It sees pandas and Optuna, which would take long to install anew.
    shell.ok(&format!(
        "rm ctl; {python} -m venv --system-site-packages --without-pip venv &&
        {python} -m pip --python venv/bin/python install --no-index berth_ctl-*-py3-none-*.whl &&
        ls venv/lib/*/site-packages/berth/py.typed && cp $SOURCE/examples/quickstart.yaml .",
        python = maturin.with_file_name("python").display()
    ));
    shell.ok("venv/bin/python $SOURCE/tests/check_module.py quickstart.yaml");
    assert_has(shell.ok("venv/bin/python $SOURCE/examples/sweep_to_dataframe.py | xargs"), "8 4001.5 2001.5");
    let said = shell.ok("venv/bin/python $SOURCE/examples/optuna_search.py");
    let numbers = Vec::from_iter(said.split(' ').filter_map(|word| word.parse::<u32>().ok()));
    assert_eq!(numbers[1], numbers[0] * (40 - numbers[0]), "{said}");
    shell.export("PATH", format!("{}:/usr/bin:/bin", shell.path("venv/bin").display()));
    assert_eq!(shell.ok("ctl jobs --state succeeded | grep -c trial-"), "16");
}
