//! Finding metrics in output, and judging them.

mod common;

use berth_spec::{MetricRegex, MetricScanner, Metrics, NotANumber, check_unit, parse_quantity};

fn scan(pattern: &str, output: &[u8], chunk: usize) -> Result<f64, String> {
    let mut scanner = MetricScanner::new(MetricRegex::compile_all([("m", pattern)]).unwrap());
    output.chunks(chunk).for_each(|chunk| scanner.feed(chunk));
    scanner.finish();
    scanner.values().next().unwrap().1.map(|quantity| quantity.value)
}

fn number(text: &str) -> Result<f64, NotANumber> {
    parse_quantity("m", text).map(|quantity| quantity.value)
}

#[test]
fn the_last_match_wins_however_the_output_is_cut() {
    let output = b"\xff speed: 1\r speed: \x1b[1;32m1,234.5\x1b[0m tok/s\r\nTotal:\r\n  7\nlast 1e3";
    for chunk in 1..output.len() {
        assert_eq!(scan(r"speed: (\S+)", output, chunk), Ok(1234.5));
        assert_eq!(scan(r"^Total:$\n\s+(\d+)$", output, chunk), Ok(7.0));
        assert_eq!(scan(r"last (\S+)", output, chunk), Ok(1000.0));
    }
}

#[test]
fn a_match_is_found_inside_a_huge_line() {
    let output = ["x".repeat(3 << 20), " speed: 42 ".into(), "y".repeat(3 << 20)].concat();
    assert_eq!(scan(r"speed: (\d+)", output.as_bytes(), 50_000), Ok(42.0));
    assert!(scan(r"^(y)", output.as_bytes(), 50_000).unwrap_err().contains("never matched"));
}

#[test]
fn what_is_no_number_is_no_value() {
    for text in ["nan", "inf", "", "1.2k", "3M", "1m30s", "0x1F", "12abc", "1.2.3", "1e999", "12:30"] {
        assert_eq!(number(text), Err(NotANumber::Text), "{text}");
    }
    assert_eq!(["-3.", "12%", "1,000,000", ".5"].map(number), [-3.0, 12.0, 1e6, 0.5].map(Ok));
    assert!(scan(r"a: (\S+)", b"a: 1\na: nan\n", 99).unwrap_err().contains("captured `nan`"));
}

#[test]
fn missing_values_and_division_by_zero_are_null_and_compare_as_false() {
    let yaml = "run: x $n\nsweep: {n: [1, 2]}\nmetrics: {a: (a), b: (b), c: {expr: n / a}, d: {expr: b + 1}}\n\
                check: b != 1 || a > 0\ncutoff: {axis: n, when: failed}";
    let plan = common::submit(yaml, &[]).unwrap().plan;
    let judge = |a| plan.spec.judge(&plan.params(2), &Metrics::from([("a".to_owned(), Some(a))]), true);
    let verdict = judge(0.0);
    assert_eq!((verdict.metrics["c"], verdict.metrics["d"]), (None, None));
    assert_eq!(verdict.failed_check.unwrap(), "the check failed: `b != 1 || a > 0` with b = null, a = 0");
    assert_eq!(verdict.cutoff.unwrap(), "`failed` with failed = true");
    let verdict = judge(4.0);
    assert_eq!((verdict.metrics["c"], verdict.failed_check, verdict.cutoff), (Some(0.5), None, None));
}

#[test]
fn a_comma_that_may_be_a_decimal_one_gives_no_value() {
    for text in ["1,5", "0,123", "1,234", "12,345ms", "1234,567", "1.234,5", "1234,567.8", "1,23,456"] {
        assert_eq!(number(text), Err(NotANumber::DoubtfulComma), "{text}");
    }
    assert!(scan(r"took (\S+) ms", b"took 1234,567 ms", 99).unwrap_err().contains("may be a decimal one"));
}

#[test]
fn a_unit_is_overlooked_but_never_mixed_with_another() {
    assert_eq!(["12.5ms", "12.5 W", "12.5it/s]", "12.5GiB/s", "12.5x", "12.5µs"].map(number), [Ok(12.5); 6]);
    let in_ms = |text| parse_quantity("p99_ms", text).unwrap();
    assert_eq!(["950ms", "1.2s", "250us"].map(in_ms), [950.0, 1200.0, 0.25].map(Into::into));
    let mut columns = Default::default();
    assert_eq!(["ms", "", "ms"].map(|unit| check_unit(&mut columns, "p99", unit)), [Ok(()), Ok(()), Ok(())]);
    assert!(check_unit(&mut columns, "p99", "s").unwrap_err().contains("name it `p99_ms`"));
}

#[test]
fn a_part_of_a_number_is_no_value() {
    for (pattern, line, whole) in [
        (r"took ([\d.]+)", "took 1234,567 ms", "1234,567"),
        (r"([\d.]+) ms", "took 1234,567 ms", "1234,567"),
        (r"n=(\d+)", "n=1,234,567", "1,234,567"),
        (r"n=(\d+)", "n=12.7", "12.7"),
        (r"loss ([\d.]+)", "loss 1.5e-05", "1.5e-05"),
        (r"([\d.]+) dB", "gain -3.2 dB", "-3.2"),
        (r"n=(\S+)", "n=1\u{202f}234", "1\u{202f}234"),
    ] {
        assert!(scan(pattern, line.as_bytes(), 99).unwrap_err().contains(&format!("a part of `{whole}`")), "{line}");
    }
    for (pattern, line) in [
        (r"n=(\d+)", "n=12, m=3"),
        (r"n=(\d+)", "n=12."),
        (r"n=(\d+)\.", "n=12.7"),
        (r"^\d+,(\d+)", "1,12,300"),
        (r"^(\d+)", "12,3,4"),
        (r"(\d+) steps", "run-12 steps"),
    ] {
        assert_eq!(scan(pattern, line.as_bytes(), 99), Ok(12.0), "{line}");
    }
}

#[test]
fn the_group_with_the_metrics_name_is_taken_and_a_doubtful_one_is_refused() {
    assert_eq!(scan(r"(?P<size>\d+) (?P<m>\S+)", b"1024 7.5", 99), Ok(7.5));
    assert_eq!(scan(r"a (\d+)|b (\d+)", b"b 2", 99), Ok(2.0));
    let refusal = |pattern: &str| common::submit(&format!("run: x\nmetrics: {{m: '{pattern}'}}"), &[]).err();
    assert!(refusal(r"(?P<size>\d+) (\S+)").unwrap().contains("none is named `m`"));
    assert!(refusal(r"P99 TTFT (ms): (\S+)").unwrap().contains(r"write `\(ms\)`"));
    assert_eq!([r"(?P<value>\d+)", r"(\S+) (ms|s)"].map(refusal), [None, None]);
    assert!(scan(r"(\S+) (ms)", b"5 (ms)", 99).unwrap_err().contains(r"write `\(ms\)`"));
}

#[test]
fn a_match_before_a_gap_in_the_log_may_not_be_the_last() {
    let log = b"a 1 b 1\n[berth: 9 bytes of output were left out, to keep the log within 1 MiB]\nb 2\nend\n";
    for chunk in 1..log.len() {
        assert!(scan(r"a (\d)", log, chunk).unwrap_err().contains("the log lacks"), "{chunk}");
        assert_eq!(scan(r"b (\d)", log, chunk), Ok(2.0));
    }
}

#[test]
fn any_name_can_stand_in_an_expression() {
    let yaml = "run: x\nmetrics: {'acc,none': {file: r.json}, a.b: {file: r.json}, sum: {expr: '`acc,none` + a.b'}}";
    let plan = common::submit(yaml, &[]).unwrap().plan;
    let measured = Metrics::from([("acc,none".to_owned(), Some(0.5)), ("a.b".to_owned(), Some(2.0))]);
    assert_eq!(plan.spec.judge(&plan.params(1), &measured, true).metrics["sum"], Some(2.5));
}

#[test]
fn a_window_begins_at_the_first_from_and_ends_at_each_later_to_however_the_output_is_cut() {
    let output = b"done\ngo on\n\x1b[1mgo\x1b[0m\r\nwork\ngo\ndone, twice done\r50%\rdone";
    for chunk in 1..4 {
        let mut scanner = berth_spec::MarkScanner::new(Some("^go$"), Some("done")).unwrap();
        let mut marks: Vec<_> = output.chunks(chunk).map(|chunk| scanner.feed(chunk)).collect();
        marks.push(scanner.finish());
        let events = marks.iter().flat_map(|marks| [marks.begins.then_some('('), marks.ends.then_some(')')]);
        assert_eq!(events.flatten().collect::<String>(), "())");
        assert!(marks.iter().position(|marks| marks.begins).unwrap() * chunk >= 19);
    }
}

#[test]
fn a_unit_or_a_sign_just_outside_the_capture_counts() {
    let read = |name: &str, pattern: &str, line: &str| {
        let mut scanner = MetricScanner::new(MetricRegex::compile_all([(name, pattern)]).unwrap());
        scanner.feed(line.as_bytes());
        scanner.finish();
        scanner.values().next().unwrap().1.ok().map(|found| format!("{}{}", found.value, found.unit))
    };
    for (name, pattern, line, expected) in [
        ("lat_ms", r"lat (\S+)", "lat 1.2 s", Some("1200")),
        ("lat_ms", r"lat ([\d.]+)", "lat 1.2s, done", Some("1200")),
        ("lat_ms", r"lat (\S+) s", "lat 1.2 s", Some("1.2")),
        ("peak_mib", r"(\S+)", "1.5GiB", Some("1536")),
        ("energy_j", r"e (\S+)", "e 12.5 kJ", Some("12500")),
        ("speed", r"([\d.]+)", "2.0s/it]", Some("2s/it")),
        ("n", r"n=(\d+)", "n=5 s=3", Some("5")),
        ("n", r"n (\d+)", "n 5 samples", Some("5")),
        ("n", r"n ([\d.]+)", "n 3M", None),
        ("n", r"j\D*([\d.]+)", "j -0.35", None),
        ("n", r"o \D*(\d+)", "o .5", None),
        ("n", r"o.*(\d+)", "o 125", None),
        ("n", r"o.*?(\d+)", "o 125", Some("125")),
        ("n", r"t (\d+)", "t 01:23", None),
    ] {
        assert_eq!(read(name, pattern, line).as_deref(), expected, "{pattern} on {line}");
    }
}
