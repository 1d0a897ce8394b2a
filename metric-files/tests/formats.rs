//! Each kind of file, as programs and people write it.

use berth_metric_files::{Contents, Source, read_archive};
use std::fs::File;
use std::io::Write;

fn file(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn source(glob: &str, key: &str) -> Source {
    Source { name: "m".to_owned(), glob: glob.to_owned(), key: key.to_owned() }
}

fn read(name: &str, text: impl AsRef<[u8]>, key: &str) -> Result<f64, String> {
    let file = file(text.as_ref());
    let (_, value) = Contents::of(&file).unwrap().read_metrics(name, &[&source("", key)]).remove(0);
    value.map(|quantity| quantity.value).map_err(|warning| warning.replace("metric `m`: ", ""))
}

#[test]
fn a_key_counts_from_either_end_of_an_array_and_may_have_dots_of_its_own() {
    let json =
        r#"[{"x": 1}, {"x": -2e-1, "p99.9": "3ms", "in": [4, [5, 6]]}, {"x": 7, "s": "NaN \" I", "y": -Infinity}]"#;
    let found = ["0.x", "-1.x", "-2.x", "-3.x", "1.p99.9", "-2.in.-1.-2"].map(|key| read("r.json", json, key).unwrap());
    assert_eq!(found, [1.0, 7.0, -0.2, 1.0, 3.0, 5.0]);
    for key in ["-4.x", "3.x", "-1.p99.9"] {
        assert!(read("r.json", json, key).unwrap_err().contains("has no key"), "{key}");
    }
    assert_eq!(read("r.json", json, "-1.y").unwrap_err(), "`-1.y` in r.json isn't a number");
}

#[test]
fn only_the_last_line_of_json_lines_counts() {
    assert_eq!(read("r", "{\"x\": 1}\n{\"x\": 2}\n\n", "x"), Ok(2.0));
    assert_eq!(read("r", "{\"x\": 1}\r\n{\"x\": 2}", "-1.x"), Ok(2.0));
    assert_eq!(read("r", "loading\n{\"x\": 2}\n", "x"), Ok(2.0));
    assert!(read("r", "{\"x\": 1}\n{\"y\": 2}\n", "x").unwrap_err().contains("has no key `x`"));
    for cut_short in ["{\"x\": 1}\n{\"x\": 2", "[\n{\"x\": 1},\n{\"x\": 2}", ""] {
        assert!(read("r", cut_short, "x").unwrap_err().contains("isn't valid JSON"), "{cut_short}");
    }
}

#[test]
fn a_wrong_key_is_told_the_right_one() {
    let json = r#"{"latency": {"p99_ms": 1}, "throughput": 2}"#;
    assert_eq!(read("r", json, "p99_ms").unwrap_err(), "r has no key `p99_ms`: did you mean `latency.p99_ms`?");
    assert_eq!(read("r", json, "tps").unwrap_err(), "r has no key `tps`, but latency.p99_ms, throughput");
    assert_eq!(read("r.csv", "tps,b\n1,2", "tsp").unwrap_err(), "r.csv has no column `tsp`: did you mean `tps`?");
}

#[test]
fn a_table_gives_its_last_row_however_it_was_saved() {
    let utf16: Vec<u8> = "\u{feff}n\ttps\r\n1\t2.5\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read("r.tsv", utf16, "tps"), Ok(2.5));
    for table in [
        "n,tps\n0,9\n1,2.5",
        "\u{feff}tps;n\r\n9;0\r\n2.5;1\r\n;\r\n\r\n",
        "Results, of today\n\nN, TPS\n0, 9\n1, 2.5 tok/s\n",
        "sep=|\nnote|tps\n\"a\nb|c\"|\"2.5\"\n# done\n",
        "n,tps\n0,9\nn,tps\n1,2.5\n",
        "tps\n2.5\n",
    ] {
        assert_eq!(read("r.CSV", table, "tps"), Ok(2.5), "{table}");
    }
}

#[test]
fn a_doubtful_table_gives_no_number() {
    for (table, cause) in [
        ("n,tps\n1,2,5\n", "3 cells in its last row"),
        ("n,tps,x\n1,9,0\n2,2", "2 cells in its last row"),
        ("n;tps\n1;2,500\n", "may be a decimal one"),
        ("n,tps\n1,9\nn,tps\n", "no row after its header"),
        ("tps,tps\n1,2\n", "several columns"),
        ("n,tps\n1,9\n2,\n", "isn't a number"),
    ] {
        assert!(read("r.csv", table, "tps").unwrap_err().contains(cause), "{table}");
    }
}

#[test]
fn a_long_array_crowds_no_plain_number_out() {
    let file = file(br#"{"all": [1, 2, 3, 4], "a": {"b": null}, "c": 5, "text": "6"}"#);
    let expected = [("a.b", None), ("c", Some(5.0)), ("all.0", Some(1.0))].map(|(path, value)| (path.into(), value));
    assert_eq!(Contents::of(&file).unwrap().read_numbers(3).unwrap(), expected);
}

#[test]
fn an_archive_gives_its_newest_match_if_that_is_clear() {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, modified, x) in [("a1.json", 9, 1), ("a2.json", 5, 2), ("b.json", 9, 3), ("d/a3.json", 20, 4)] {
        let text = format!("{{\"x\": {x}}}");
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mtime(modified);
        archive.append_data(&mut header, path, text.as_bytes()).unwrap();
    }
    let archive = file(&archive.into_inner().unwrap());
    let read = |glob| read_archive(&archive, &[source(glob, "x")]).unwrap().remove(0).1.map(|found| found.value);
    assert_eq!(["a*.json", "./d/*", "**/a*"].map(read), [Ok(1.0), Ok(4.0), Ok(4.0)]);
    assert!(read("*.json").unwrap_err().contains("equally new"));
    assert!(read("/b.json").unwrap_err().contains("no file matches"));
}

#[test]
fn keys_that_share_a_list_each_get_their_own_item() {
    let file = file(br#"{"a": [{"x": 1, "y": 2}, {"x": 3}, {"x": 5, "y": 6}], "a-b": 7, "a.0": {"z": 8}}"#);
    let sources = ["a.-1.x", "a.-3.x", "a.0.x", "a.-3.y", "a.2.y", "a.-1.x", "a-b", "a.0.z"].map(|key| source("", key));
    let findings = Contents::of(&file).unwrap().read_metrics("r", &Vec::from_iter(&sources));
    let values = Vec::from_iter(findings.into_iter().map(|(_, found)| found.unwrap().value));
    assert_eq!(values, [5.0, 1.0, 1.0, 2.0, 6.0, 5.0, 7.0, 8.0]);
}

#[test]
fn what_would_have_to_be_held_in_memory_meets_a_limit() {
    let list = format!("[7{}]", ",1".repeat(999));
    assert_eq!(read("r", &list, "-1000"), Ok(7.0));
    assert!(read("r", &list, "-1001").unwrap_err().contains("limit of 1,000"));
    let beside = |value: String| read("r", format!(r#"{{"a": {value}, "x": 7}}"#), "x");
    assert_eq!(beside(format!(r#""{}""#, r#"\ud83d\ude00\""#.repeat(50_000))), Ok(7.0));
    assert_eq!(beside("[".repeat(9999) + &"]".repeat(9999)), Ok(7.0));
    assert!(beside("[".repeat(10_000) + &"]".repeat(10_000)).unwrap_err().contains("limit of 10,000"));
    assert!(beside("1".repeat(70_000)).unwrap_err().contains("limit of 64 KiB"));
    assert_eq!(read("r.csv", format!("x,y\n7,{}\n", "a".repeat(15 << 20)), "x"), Ok(7.0));
    for long in ["a".repeat(17 << 20), ",".repeat(1_100_000)] {
        assert!(read("r.csv", format!("x,y\n7,{long}\n"), "x").unwrap_err().contains("over the limit"));
    }
}
