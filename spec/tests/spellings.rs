//! Quantities as people write them, and job files as Berth writes them.

mod common;

use common::submit;
use proptest::prelude::*;

#[test]
fn each_spelling_of_a_value_means_the_same() {
    let point = |field: &str, value: &str| {
        let point = submit(&format!("run: x\n{field}: {value}"), &[]).unwrap().plan.point(1).unwrap();
        (point.request, point.limits)
    };
    for size in ["40GiB", "40G", "40GB", "40gi", "40 gb", "40960M"] {
        assert_eq!(point("gpu_memory", size).0.gpu_memory_mib, 40_960, "{size}");
    }
    for watts in ["175", "175W", "175 W", "175w", "175.0"] {
        assert_eq!(point("power_limit", watts).0.power_limit_mw, Some(175_000), "{watts}");
    }
    for time in ["5400", "1h30m", "90min", "1.5h", "1H 30m", "1:30:00", "01:30:00", "0-01:30:00"] {
        assert_eq!(point("timeout", time).1.timeout.unwrap().as_secs(), 5400, "{time}");
    }
    assert_eq!(point("timeout", "2-12:00:00").1.timeout.unwrap().as_secs(), 60 * 3600);
    for signal in ["SIGINT", "sigint", "INT", "int", "2"] {
        assert_eq!(point("stop_signal", signal).1.stop_signal, 2, "{signal}");
    }
    for (yes, no) in [("true", "false"), ("yes", "no"), ("True", "False"), ("YES", "NO"), ("on", "off")] {
        assert!(point("exclusive", yes).0.exclusive && !point("exclusive", no).0.exclusive, "{yes}");
    }
}

#[test]
fn the_starter_file_is_right_with_every_field_that_it_offers() {
    let file = berth_spec::starter_file();
    assert_eq!(submit(&file, &[]).unwrap().plan.total(), 3);
    assert_eq!(submit(&file.replace("\n# ", "\n"), &[]).unwrap().plan.total(), 6);
}

proptest! {
    #[test]
    fn a_job_that_is_written_out_submits_as_itself(
        values in prop::collection::vec("[-01.e:#$'\"{}&*~ \n\tnul<é]{0,6}|null|true|<<", 1..4),
        name in "[a$ ]{0,4}b",
    ) {
        let job = serde_json::json!({"name": name.replace('$', "$$"), "workdir": "$HOME", "sweep": {"x": values}, "run": ["echo", "{x}", values[0]]});
        let first = submit(&job.to_string(), &[]).unwrap().json();
        prop_assert_eq!(submit(&berth_spec::job_file(&first).unwrap(), &[]).unwrap().json(), first);
    }
}

#[test]
fn a_job_is_named_after_its_program_and_never_like_an_id() {
    let name = |script: &str| submit(&serde_json::json!({"run": script}).to_string(), &[]).unwrap().plan.spec.name;
    let scripts = ["$HOME/bin/train --lr 3", "# set up\nA=b python x.py", "$PYTHON 3"];
    assert_eq!(scripts.map(name), ["train", "python", "job"]);
    assert!(submit("run: x\ntimout: null", &[]).is_err());
}
