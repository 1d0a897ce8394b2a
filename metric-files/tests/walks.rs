//! Searches for files, among links of every kind.

use berth_metric_files::{Links, Walker};
use std::os::unix::fs::symlink;
use std::path::Path;
use tempfile::TempDir;

fn tree(files: &[&str], links: &[(&str, &str)]) -> TempDir {
    let root = TempDir::new().unwrap();
    for file in files.iter().map(|file| root.path().join(file)) {
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, "").unwrap();
    }
    links.iter().for_each(|(link, target)| symlink(target, root.path().join(link)).unwrap());
    root
}

fn find(mut walker: Walker, root: &Path, pattern: &str, links: Links) -> Result<String, String> {
    let paths = walker.find(&format!("{}/{pattern}", root.display()), links)?;
    let mut paths = Vec::from_iter(paths.iter().map(|path| path.strip_prefix(root).unwrap().display().to_string()));
    paths.sort();
    Ok(paths.join(" "))
}

#[test]
fn a_sweep_gets_every_path_but_none_that_is_hidden_or_goes_round() {
    let root = tree(&["c/1/m", "c/2/m", "c/.3/m", "c/x"], &[("c/last", "2"), ("c/1/up", "..")]);
    let find = |pattern| find(Walker::like_a_shell(), root.path(), pattern, Links::EveryPath).unwrap();
    assert_eq!(["c/*/m", "**/m", "c/**/**/m"].map(find), ["c/1/m c/2/m c/last/m"; 3]);
    assert_eq!(["c/*", "c/*/", "c//x", "c/y"].map(find), ["c/1 c/2 c/last c/x", "c/1 c/2 c/last", "c/x", ""]);
    assert_eq!(find("c/**"), "c/1 c/1/up c/2 c/last");
}

#[test]
fn a_metric_finds_a_file_once_and_by_its_own_name() {
    let root = tree(&["w/run/r", "w/.old/r", "far/r"], &[("w/a", "."), ("w/last", "run"), ("w/out", "../far")]);
    let find = |pattern, links| find(Walker::default(), root.path(), pattern, links).unwrap();
    assert_eq!(find("w/**/r", Links::Once), "w/.old/r w/out/r w/run/r");
    assert_eq!(find("w/**/r", Links::NotAtAnyDepth), "w/.old/r w/run/r");
    assert_eq!(find("w/**/last/r", Links::NotAtAnyDepth), "w/last/r");
}

#[test]
fn links_that_multiply_the_paths_meet_a_limit() {
    let (a, b) = ("a".repeat(100), "b".repeat(100));
    let root = tree(&[], &[(&a, "."), (&b, ".")]);
    let pattern = ["*"; 30].join("/");
    assert!(find(Walker::default(), root.path(), &pattern, Links::EveryPath).unwrap_err().contains("limit of 64 MiB"));
    assert_eq!(find(Walker::default(), root.path(), &pattern, Links::Once).unwrap().split(' ').count(), 2);
}

#[test]
fn the_limit_on_names_is_for_all_searches_together() {
    let names = Vec::from_iter((0..9999).map(|n| n.to_string()));
    let root = tree(&Vec::from_iter(names.iter().map(String::as_str)), &[]);
    let (mut walker, pattern) = (Walker::default(), format!("{}/**/none", root.path().display()));
    let errors = (0..1001).filter_map(|search| Some((search, walker.find(&pattern, Links::Once).err()?)));
    let (search, error) = errors.into_iter().next().unwrap();
    assert!(search >= 999 && error.contains("limit of 10,000,000 names"), "{search}: {error}");
}
