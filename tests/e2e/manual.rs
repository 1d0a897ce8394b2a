//! What the README and the manual tell people to type, and the packages that they install.

use crate::assert_has;
use berth_tests::{Cluster, Shell, binary, files_under, has_program, installed, repository};
use std::path::Path;

/// The code blocks in this language.
fn blocks(page: &Path, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(repository().join(page)).unwrap();
    text.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

/// The README's first command, with an installed `ctl` and its examples in place of the checkout.
fn run_quickstart(shell: &Shell) {
    let quickstart = blocks("README.md".as_ref(), "sh").remove(0);
    let arguments = quickstart.lines().next().unwrap().strip_prefix("cargo run --locked -- ").unwrap();
    let table = shell.ok(&format!("cd usr/share/doc/berth; ctl {arguments}"));
    assert_eq!(table.lines().filter(|row| row.contains("succeeded")).count(), 6, "{table}");
}

#[test]
fn the_quickstart_runs_from_the_tarball_and_from_the_deb() {
    if !has_program("dpkg-deb") || !has_program("strip") {
        return;
    }
    let mut builder = Shell::default();
    // At its usual level it takes minutes over a debug build.
    builder.export("DPKG_DEB_COMPRESSOR_LEVEL", 1);
    builder.ok(&format!("strip -o ctl {} && {}/deploy/package ctl out", binary().display(), repository().display()));
    for unpack in ["mkdir usr; tar -xzf $OUT/*.tar.gz --strip-components 1 -C usr", "dpkg-deb --extract $OUT/*.deb ."] {
        let mut shell = Shell::default();
        shell.export("OUT", builder.path("out").display());
        shell.ok(unpack);
        shell.export("PATH", format!("{}:/usr/bin:/bin", shell.path("usr/bin").display()));
        run_quickstart(&shell);
        shell.ok("ctl init; ctl submit -f job.yaml --simulate-gpus 4 --wait");
        shell.ok("ls usr/share/{man/man1/ctl-submit.1.gz,bash-completion/completions/ctl} usr/lib/systemd/system/berth-agent.service");
    }
}

#[test]
fn cargo_run_means_ctl() {
    let mut metadata = std::process::Command::new(env!("CARGO"));
    metadata.args(["metadata", "--no-deps", "--offline", "--format-version", "1"]).current_dir(repository());
    let metadata: serde_json::Value = serde_json::from_slice(&metadata.output().unwrap().stdout).unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    assert_eq!(Vec::from_iter(packages.iter().filter_map(|package| package["default_run"].as_str())), ["ctl"]);
}

#[test]
fn every_job_file_in_the_manual_and_the_examples_is_accepted() {
    let mut shell = Shell::default();
    shell.export("MODEL", "m");
    shell.ok("mkdir ckpt; touch ckpt/1; printf 'tp,rate\n2,1' > points.csv");
    let pages = files_under(&repository().join("docs")).into_iter().chain([repository().join("README.md")]);
    // That page's YAML is for Helm.
    let pages =
        pages.filter(|page| page.extension().is_some_and(|end| end == "md") && !page.ends_with("kubernetes.md"));
    let files = Vec::from_iter(pages.flat_map(|page| blocks(&page, "yaml")));
    assert!(files.len() >= 8);
    for file in files {
        // A page shows only the fields that it is about.
        let rest = [
            ("run:", "true"),
            ("sweep:", "{model: m, tp: 2, watts: 1, rate: 1}"),
            ("metrics:", "{p99_ttft_ms: '(.)'}"),
        ];
        let has = |key: &str| file.lines().any(|line| line.starts_with(key));
        let missing = rest.into_iter().filter(|(key, _)| !has(key) && (*key == "sweep:" || !has("load:")));
        shell.write("job.yaml", &missing.fold(file.clone(), |text, (key, value)| format!("{text}{key} {value}\n")));
        let outcome = shell.run("ctl submit -f job.yaml --dry-run");
        assert_eq!(outcome.status, 0, "{file}\n{}", outcome.stderr);
    }
    shell.ok(&format!(
        "for file in {}/examples/*.yaml; do ctl submit -f $file --dry-run || exit; done",
        repository().display()
    ));
}

#[test]
fn the_readmes_script_and_its_job_file_give_the_same_numbers() {
    let cluster = Cluster::simulated(2);
    cluster.write("bin/nvidia-smi", "#!/bin/sh\nprintf '0, 3\\n1, 3\\n'");
    cluster.write(
        "bin/python",
        "#!/bin/bash\necho Generating; echo Generated 9 tokens; echo \"Throughput: $(($3 * 7 + $5)).5 tokens/s\"",
    );
    cluster.write("before.sh", &blocks("README.md".as_ref(), "bash")[0]);
    cluster.write("after.yaml", &blocks("README.md".as_ref(), "yaml")[0]);
    cluster.ok("bash before.sh; ctl submit -f after.yaml --wait");
    let table =
        cluster.ok("ctl results last --format csv --columns batch,length,tokens_per_s | tail -n +2 | tr -d '\r'");
    assert_eq!((table.lines().count(), table.as_str()), (8, cluster.read("results.csv").trim()));
}

#[test]
fn the_tutorial_comes_to_the_answer_that_it_states() {
    let (shell, page) = (Shell::default(), Path::new("docs/tutorial.md"));
    shell.write("bench.sh", &blocks(page, "bash")[0]);
    shell.write("sweep.yaml", &blocks(page, "yaml")[0]);
    let said = Vec::from_iter(blocks(page, "sh").iter().map(|step| shell.ok(&format!("set -e; exec 2>&1; {step}"))));
    assert_has(&said[0], "Throughput: 133 tokens/s");
    assert_eq!(said[2].lines().nth(1).unwrap().split_whitespace().collect::<Vec<_>>(), ["2", "16", "160"]);
    assert_has(&said[3], "tp=2 batch=16");
}

#[test]
fn python_drives_a_cluster_from_the_proto_files() {
    let Some(python) = installed("python/bin/python") else { return };
    let cluster = Cluster::simulated(2);
    let client = format!(
        "{} -B {}/examples/python_client.py --ca ../controller/ca.pem",
        python.display(),
        repository().display()
    );
    let rows: Vec<serde_json::Value> = cluster.ok(&client).lines().map(|row| row.parse().unwrap()).collect();
    assert_eq!(crate::column(&rows, "/metrics/throughput"), "100.0 200.0 400.0");
    assert_eq!(rows[2]["log"], "Throughput: 400\n");
    assert_has(cluster.fails(1, &format!("BERTH_TOKEN=$(cat ../controller/join.token) {client}")), "join token");
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let pages = files_under(&repository().join("docs")).into_iter().filter(|page| page.extension().unwrap() == "md");
    for page in pages.chain(["README.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(|name| repository().join(name))) {
        let text = std::fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("http")) {
            let (path, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if path.is_empty() { page.clone() } else { page.with_file_name(path) };
            let anchor = |title: &str| {
                title
                    .trim()
                    .to_lowercase()
                    .replace(' ', "-")
                    .replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
            };
            let has_section = |text: String| {
                text.lines().any(|line| line.starts_with('#') && anchor(line.trim_start_matches('#')) == section)
            };
            let is_there = if section.is_empty() {
                target.exists()
            } else {
                std::fs::read_to_string(target).is_ok_and(has_section)
            };
            assert!(is_there, "{} links to {link}", page.display());
        }
    }
}
