//! A Docker image that is made of this machine's own programs, so that no registry is needed.

use crate::{Shell, free_address, may};
use std::process::Command;

const PROGRAMS: &str = "sh bash cat df env head id ls mkdir sleep stat stty tail touch";

pub struct Image(String);

impl Image {
    /// Its name is `$IMAGE` in the shell. `None` without an engine.
    pub fn build(shell: &mut Shell) -> Option<Image> {
        may("use a Docker engine", Command::new("docker").arg("info")).then_some(())?;
        let name = format!("berth-test:{}", free_address().replace(':', "-"));
        shell.export("IMAGE", &name);
        shell.ok(&format!(
            r#"set -e; mkdir -p ../image/{{bin,tmp}}; cd ../image; chmod 1777 tmp
            for program in {PROGRAMS}; do cp -L "$(type -P $program)" bin; done
            ldd bin/* | grep -o '/[^ :]* (' | tr -d ' (' | sort -u | xargs cp -L --parents -t .
            tar -c . | docker import --change 'ENV PATH=/bin FROM_IMAGE=yes' - $IMAGE; rm -r ../image"#
        ));
        Some(Image(name))
    }

    /// The ids of its containers, also those that have ended.
    pub fn containers(&self) -> Vec<String> {
        let listed = Command::new("docker").args(["ps", "-aq", "--filter", &format!("ancestor={}", self.0)]).output();
        String::from_utf8_lossy(&listed.unwrap().stdout).lines().map(str::to_owned).collect()
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["rm", "--force"]).args(self.containers()).output();
        let _ = Command::new("docker").args(["rmi", &self.0]).output();
    }
}
