//! Job files and spreadsheets as people save them. Each gives the clean file's job, or says what is ambiguous.

use crate::assert_has;
use berth_tests::{Cluster, Shell};

const CLEAN: &str = "\
name: é
gpu_memory: 40GiB
power_limit: 175
timeout: 5400
stop_signal: SIGINT
exclusive: true
env:
  NOTE: 😀
sweep:
  rate:
    - 1.50
    - 2
run: |
  echo one $rate
  echo two
";

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

fn save(shell: &Shell, name: &str, contents: impl AsRef<[u8]>) {
    std::fs::write(shell.path(name), contents).unwrap();
}

#[test]
fn every_way_to_save_a_file_gives_the_same_job() {
    let cluster = Cluster::new(None);
    let stored = |command: &str| cluster.ok(&format!("ctl show $(ctl submit --allow-unplaceable {command}) --spec"));
    save(&cluster, "clean.yaml", CLEAN);
    let clean = stored("-f clean.yaml");
    assert_has(&clean, "echo one $rate\n  echo two");
    assert_eq!(stored("-f - < clean.yaml"), clean);
    let json = r#"{"name": "\u00e9", "gpu_memory": "40GiB", "power_limit": 175, "timeout": 5400, "stop_signal": "SIGINT", "node": null,
        "exclusive": true, "env": {"NOTE": "\ud83d\ude00"}, "sweep": {"rate": [1.50,2]}, "run": "echo one $rate\necho two\n"}"#;
    let merged = "x-base: &base {gpu_memory: 40GiB, power_limit: 175, exclusive: false}\nx-more: &more {power_limit: 1, timeout: 5400}\n\
        x-rates: &rates [1.50, 2]\nname: é\n<<: [*base, *more]\nstop_signal: SIGINT\nexclusive: true\nenv: {NOTE: 😀}\n\
        sweep: {rate: *rates}\nrun: \"echo one $rate\\necho two\\n\"";
    let ways = [
        ("a byte-order mark", format!("\u{feff}{CLEAN}").into_bytes()),
        ("CRLF", CLEAN.replace('\n', "\r\n").into_bytes()),
        ("UTF-16 LE", utf16(&format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")), u16::to_le_bytes)),
        ("UTF-16 BE", utf16(&format!("\u{feff}{CLEAN}"), u16::to_be_bytes)),
        ("tabs", CLEAN.replace("  ", "\t").into_bytes()),
        ("tabs after colons", CLEAN.replace(": ", ":\t").into_bytes()),
        ("JSON", json.into()),
        ("JSON with tabs", json.replace(", \"", ",\n\t\"").into_bytes()),
        ("anchors and merges", merged.into()),
    ];
    for (way, contents) in ways {
        save(&cluster, "job", contents);
        assert_eq!(stored("-f job"), clean, "{way}");
    }
}

#[test]
fn what_is_ambiguous_is_refused_with_its_cause() {
    let shell = Shell::default();
    let refusals: [(&[u8], &str); 7] = [
        (b"run: x\nname: caf\xe9", "line 2 isn't text in UTF-8"),
        (&utf16("run: x", u16::to_le_bytes), "UTF-16 with a byte-order mark"),
        (b"run: x\nenv:\n  A: 1\n\tB: 2", "line 4 has a tab"),
        (b"run: |\n\tcat <<-END\n\t\tEND", "line 2 has a tab"),
        (b"run: x\ntimeout: 1:30", "`1h30m` or `1m30s`"),
        (b"run: x\ngpu_memory: 40", "a size with its unit"),
        (b"run: x\n<<: base", "write `<<: *ANCHOR`"),
    ];
    for (contents, cause) in refusals {
        save(&shell, "job", contents);
        assert_has(shell.fails(2, "ctl submit -f job --dry-run"), cause);
    }
}

#[test]
fn a_spreadsheet_gives_a_point_for_each_row() {
    let shell = Shell::default();
    shell.write("job.yaml", "gpus: $tp\nsweep: {csv: points.csv}\nrun: echo $rate $prompt");
    let params = |flags: &str| {
        let points = shell.json(&format!("ctl submit -f job.yaml --dry-run --json {flags}"));
        crate::column(points.as_array().unwrap(), "/params")
    };
    let clean = "tp,rate,prompt\n1,0.50,\"a, \"\"b\"\"\n$c\"\n2,010,\n";
    let separated = |by: &str| clean.replace(',', by).replace(&format!("a{by} "), "a, ");
    let ways = [
        clean.into(),
        separated(";").into_bytes(),
        separated("|").into_bytes(),
        format!("\u{feff}sep=;\r\n{};;\r\n", separated(";")).into_bytes(),
        utf16(&format!("\u{feff}{}", separated("\t")), u16::to_le_bytes),
        format!("\n,,\n{}", clean.replace("tp,rate,prompt", "tp, rate ,prompt,")).into_bytes(),
    ];
    for contents in ways {
        save(&shell, "points.csv", contents);
        assert_eq!(
            params(""),
            r#"{"tp":"1","rate":"0.50","prompt":"a, \"b\"\n$c"} {"tp":"2","rate":"010","prompt":""}"#
        );
    }
    save(&shell, "points.csv", "tp;rate;prompt\n1;2;\"0,1\"");
    assert_eq!(params("--sweep rate=7 --sweep seed=3"), r#"{"tp":"1","rate":"7","prompt":"0,1","seed":"3"}"#);
    shell.write("job.yaml", "sweep: {seed: [3], rows: {csv: points.csv}}\nrun: echo $seed $tp $rate $prompt");
    assert_eq!(params(""), r#"{"seed":"3","tp":"1","rate":"2","prompt":"0,1"}"#);

    let refusals = [
        (
            "tp;rate\r\n1;2\r\n\r\n1;0,25",
            "line 4 of `points.csv` has `0,25`, which may be a number with a decimal comma",
        ),
        ("tp,rate\n1,0,25", "line 2 of `points.csv` has 3 cells, but the header has 2"),
        ("My runs\ntp,rate\n1,2", "`My runs` in column 1 can't be a parameter's name"),
        ("tp,rate\n1,\"open\n2,x", "line 2 of `points.csv` has a double quote that is never closed"),
        ("tp,rate\n1, \"x\"", "a space before an opening double quote"),
        ("tp;rate\n1;1,5e-3", "decimal comma"),
        ("tp,tp\n1,2", "names `tp` twice"),
        ("tp,rate\n", "has no points"),
    ];
    for (contents, cause) in refusals {
        save(&shell, "points.csv", contents);
        assert_has(shell.fails(2, "ctl submit -f job.yaml --dry-run"), cause);
    }
}
