//! Finding metrics in output, and judging them.

mod common;

use berth_spec::{MetricScanner, Metrics, Span, compile_metric_regex, parse_number};

fn scan(pattern: &str, output: &[u8], chunk: usize) -> Result<f64, String> {
    let mut scanner = MetricScanner::new([("m".to_owned(), compile_metric_regex(pattern, Span::default()).unwrap())]);
    output.chunks(chunk).for_each(|chunk| scanner.feed(chunk));
    scanner.finish();
    scanner.values().next().unwrap().1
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
    assert_eq!(["1,5", "0,123", "nan", "inf", "1.234,5", ""].map(parse_number), [None; 6]);
    assert_eq!(["-3.", "12%", "1,000,000"].map(parse_number), [Some(-3.0), Some(12.0), Some(1e6)]);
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
