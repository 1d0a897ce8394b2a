//! Any text is a job or a printable error, and the controller reads an accepted job as the submitter did.
#![no_main]

use berth_spec::{Draft, Plan, Submitter};

struct SmallMachine;

impl Submitter for SmallMachine {
    fn variable(&self, name: &str) -> Option<String> {
        name.starts_with(char::is_uppercase).then(|| "2".to_owned())
    }

    fn glob(&self, _: &str) -> Result<Vec<String>, String> {
        Ok(vec!["a".to_owned(), "$b".to_owned()])
    }

    fn read(&self, _: &str) -> std::io::Result<String> {
        Ok("1\n2\n".to_owned())
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut draft = Draft::default();
    match draft.load("job.yaml", text).and_then(|()| draft.finish(&SmallMachine)) {
        Err(error) => drop(draft.sources.error(&error)),
        Ok(job) => {
            job.warnings.iter().for_each(|warning| drop(draft.sources.warning(warning)));
            let stored =
                Plan::from_submitted_json(&job.json()).expect("the controller refuses what the submitter accepted");
            assert_eq!(stored.total(), job.plan.total());
            for number in [1, stored.total()] {
                assert_eq!(stored.point(number).unwrap().request, job.plan.point(number).unwrap().request);
            }
        }
    }
});
