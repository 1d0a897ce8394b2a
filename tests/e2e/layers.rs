//! Imports point one way inside each crate, as the architecture says.

use berth_tests::repository;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// A module may import only those before it.
const LAYERS: [(&str, &str); 8] = [
    ("spec", "syntax sweep metrics load job submit"),
    ("search", "grid cutoff curve lessons probe choice search"),
    ("load", "error redaction endpoint events exchange body probe dataset prompts schedule workers tally driver"),
    ("scheduler", "types cluster job queue policy scheduler"),
    ("controller", "error shared_values storage auth grpc leader housekeeping telemetry agents api leadership"),
    ("agent", "host gpu supervisor files failure runtime config control node outputs attempt link survey"),
    ("results", "error fact numbers statistics table json summary select best recompute compare plot"),
    ("ctl", "output node_flags login local cluster daemon commands"),
];

fn files_of(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files_of(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|extension| extension == "rs").then(|| path.to_owned())),
    }
}

#[test]
fn no_module_imports_a_later_one() {
    for (name, order) in LAYERS {
        let source = repository().join(name).join("src");
        let order = Vec::from_iter(order.split(' '));
        let mut wrong = BTreeSet::new();
        for file in files_of(&source) {
            let top = Path::new(file.strip_prefix(&source).unwrap().iter().next().unwrap());
            let module = top.file_stem().unwrap().to_str().unwrap();
            if matches!(module, "lib" | "main") {
                continue;
            }
            let rank =
                order.iter().position(|known| *known == module).unwrap_or_else(|| panic!("place {name}/{module}"));
            for rest in std::fs::read_to_string(&file).unwrap().split("crate::").skip(1) {
                let imported = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
                if !order[..=rank].contains(&imported) {
                    wrong.insert(format!("{} imports {}", file.display(), rest.lines().next().unwrap()));
                }
            }
        }
        assert!(wrong.is_empty(), "{wrong:#?}");
    }
}
