use berth_spec::{Draft, Submission, Submitter};

/// A submitter with `HOME`, two checkpoints, a file of prompts and a server's script.
pub struct Machine;

impl Submitter for Machine {
    fn variable(&self, name: &str) -> Option<String> {
        (name == "HOME").then(|| "/home/a$b".to_owned())
    }

    fn glob(&self, pattern: &str) -> Result<Vec<String>, String> {
        Ok(if pattern == "ckpt/*" { vec!["ckpt/1".into(), "ckpt/2".into()] } else { Vec::new() })
    }

    fn read(&self, path: &str) -> std::io::Result<String> {
        if path == "prompts.txt" {
            Ok("a b\r\n\n$c\n".into())
        } else {
            Err(std::io::Error::new(std::io::ErrorKind::NotFound, "no such file"))
        }
    }

    fn script(&self, path: &str) -> Option<String> {
        (path == "./serve.sh").then(|| "#!/bin/sh\nexec serve --backend \"$be\" --port $BERTH_PORT".to_owned())
    }
}

/// The submission, or the error as the user sees it.
pub fn submit(yaml: &str, axes: &[&str]) -> Result<Submission, String> {
    let mut draft = Draft::default();
    let loaded = draft.load("job.yaml", yaml).and_then(|()| axes.iter().try_for_each(|axis| draft.set_axis(axis)));
    loaded.and_then(|()| draft.finish(&Machine)).map_err(|error| draft.sources.error(&error))
}
