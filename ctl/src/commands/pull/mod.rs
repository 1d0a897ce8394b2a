//! `ctl pull`.

mod placing;

use crate::cluster;
use crate::output::failure::misuse;
use crate::output::{self, Bar, note, plain};
use anyhow::{Context, Result};
use berth_client::Client;
use berth_client::Id;
use berth_model::text::{joined, plural};
use berth_proto::v1::{self, Target};
use clap::Args;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(Args)]
pub struct Flags {
    id: Id,
    /// Where to put them. A sweep's points get a numbered directory each, and a group's further members one within that [default: outputs-ID]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Which attempt, from 1 [default: the last]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
    /// Replace files that differ, and remove those of the point's other attempts
    #[arg(long)]
    force: bool,
}

const MOST_NAMED: usize = 5;

/// One attempt's outputs, and where they go.
struct Pull<'a> {
    client: &'a Client,
    target: Target,
    attempt: v1::Attempt,
    /// The point's other attempts that have outputs.
    others: Vec<v1::Attempt>,
    directory: PathBuf,
    force: bool,
}

enum Fetched {
    Nothing,
    /// Why the directory was left as it was.
    Refused(String),
    Files {
        missing: Vec<String>,
    },
}

fn some_of<'a>(paths: impl ExactSizeIterator<Item = &'a PathBuf>) -> String {
    let more = if paths.len() > MOST_NAMED { format!(" and {} more", paths.len() - MOST_NAMED) } else { String::new() };
    joined(paths.take(MOST_NAMED).map(|path| path.display()), ", ") + &more
}

/// A node also sends outputs that no report tells of: a lost attempt's, and what a shared server writes as it stops.
fn may_have_outputs(attempt: &v1::Attempt) -> bool {
    let had_a_server = attempt.state().has_ended() && !attempt.address.is_empty();
    attempt.has_outputs || attempt.state() == v1::State::Lost || had_a_server
}

/// Prints each directory that it has filled. Fails, after the rest, if some outputs couldn't be had.
pub async fn pull(Flags { id, output, attempt: number, force }: Flags) -> Result<u8> {
    let (client, id) = cluster::find(&id).await?;
    let has_folders = client.job(id.job, false).await?.is_sweep && id.point.is_none();
    let root = output.unwrap_or_else(|| format!("outputs-{id}").into());
    let mut pulls = Vec::new();
    let mut most_attempts = 0;
    let choose = |v1::Point { number: point, mut attempts, .. }| {
        most_attempts = attempts.len().max(most_attempts);
        let position = number.map_or(attempts.len(), |number| number as usize);
        if (1..=attempts.len()).contains(&position) {
            for attempt in attempts.iter_mut() {
                attempt.metrics = Vec::new();
            }
            let attempt = attempts.remove(position - 1);
            let directory = if has_folders { root.join(point.to_string()) } else { root.clone() };
            for (position, member) in attempt.each_member().iter().enumerate() {
                let others = attempts.iter().filter_map(|other| other.each_member().get(position));
                pulls.push(Pull {
                    client: &client,
                    target: Target { point: Some(point), ..id },
                    attempt: member.clone(),
                    others: others.filter(|other| may_have_outputs(other)).cloned().collect(),
                    directory: if position == 0 {
                        directory.clone()
                    } else {
                        directory.join(attempt.member_name(position).replace(' ', "-"))
                    },
                    force,
                });
            }
        }
    };
    client.points(id, choose).await?;
    if let Some(number) = number.filter(|_| pulls.is_empty()) {
        return Err(misuse(format!(
            "job {id} has no attempt {number}: it has had {}",
            plural(most_attempts, "attempt")
        )));
    }
    // A sweep's bar counts its points, and that of one directory its bytes.
    let bar = if has_folders {
        Bar::new("pulling [{bar:20}] {pos}/{len}, about {eta} left")
    } else {
        Bar::of_bytes("pulling", 0)
    };
    let show_bytes = |done, total| {
        if !has_folders {
            bar.set_length(total);
            bar.set_position(done);
        }
    };
    bar.set_length(pulls.len() as u64);
    let mut status = 0;
    let mut has_pulled = false;
    for pull in bar.wrap_iter(pulls.into_iter()) {
        let mut problems = pull.left_on_the_node();
        let fetched = if may_have_outputs(&pull.attempt) { pull.fetch(show_bytes).await? } else { Fetched::Nothing };
        match fetched {
            Fetched::Nothing if pull.attempt.state() == v1::State::Lost && pull.attempt.output_dir.is_empty() => {
                let node = &pull.attempt.node;
                problems.push(format!(
                    "it was lost, and node {node} has sent no outputs; any are in its agent's `outputs`"
                ));
            }
            Fetched::Nothing => {}
            Fetched::Refused(problem) => problems.push(problem),
            Fetched::Files { missing } => {
                has_pulled = true;
                bar.suspend(|| output::line(plain(&pull.directory.to_string_lossy())))?;
                problems.extend(missing);
            }
        }
        for problem in problems {
            note(format!("job {}: {problem}", if has_folders { pull.target } else { id }));
            status = 1;
        }
    }
    if !has_pulled && status == 0 {
        note(format!("job {id} has no outputs: only what it writes to $BERTH_OUTPUT_DIR, or with `sync`, is kept"));
    }
    Ok(status)
}

impl Pull<'_> {
    fn left_on_the_node(&self) -> Vec<String> {
        let v1::Attempt { node, output_dir, outputs_left_out, .. } = &self.attempt;
        if !self.attempt.state().has_ended() {
            vec![format!("it is still running on node {node}, where `ctl exec` can look into its $BERTH_OUTPUT_DIR")]
        } else if outputs_left_out.is_empty() {
            Vec::new()
        } else {
            vec![format!("some outputs are only in {node}:{output_dir}: {}", outputs_left_out.join("; "))]
        }
    }

    fn unwritable(&self) -> String {
        format!("can't write to {}", self.directory.display())
    }

    /// The inner error is the controller's note, if it has no such outputs.
    async fn archive_of(&self, attempt: &v1::Attempt, show_bytes: impl Fn(u64, u64)) -> Result<Result<File, String>> {
        let mut archive = tempfile::tempfile_in(&self.directory).with_context(|| self.unwritable())?;
        let take = |data: &[u8]| archive.write_all(data).with_context(|| self.unwritable());
        Ok(self.client.read_outputs(self.target, attempt, take, show_bytes).await?.map_or(Ok(archive), Err))
    }

    /// The files in the directory that only the point's other attempts have.
    async fn strays(&self, own: &File) -> Result<BTreeSet<PathBuf>> {
        let own = placing::files_in(own)?;
        let mut strays = BTreeSet::new();
        if !self.others.is_empty() && fs::read_dir(&self.directory)?.next().is_some() {
            for other in &self.others {
                if let Ok(archive) = self.archive_of(other, |_, _| {}).await? {
                    strays.extend(&placing::files_in(&archive)? - &own);
                }
            }
        }
        strays.retain(|name| placing::holds(&self.directory, name));
        Ok(strays)
    }

    async fn fetch(&self, show_bytes: impl Fn(u64, u64)) -> Result<Fetched> {
        let directory: &Path = &self.directory;
        let new_folders = Vec::from_iter(directory.ancestors().take_while(|folder| !folder.exists()));
        fs::create_dir_all(directory).with_context(|| self.unwritable())?;
        let archive = match self.archive_of(&self.attempt, show_bytes).await? {
            Ok(archive) if archive.metadata()?.len() > 0 => archive,
            other => {
                for folder in new_folders {
                    let _ = fs::remove_dir(folder);
                }
                return Ok(other.map_or_else(Fetched::Refused, |_| Fetched::Nothing));
            }
        };
        let strays = self.strays(&archive).await?;
        let comparison = placing::compare(&archive, directory)?;
        let obstacle = if !strays.is_empty() {
            Some(format!("has files of another attempt ({})", some_of(strays.iter())))
        } else if !comparison.differing.is_empty() {
            Some(format!("has files that differ ({})", some_of(comparison.differing.iter())))
        } else {
            None
        };
        if let Some(obstacle) = obstacle.filter(|_| !self.force) {
            let way_out = "choose another directory with -o, or replace them with --force";
            return Ok(Fetched::Refused(format!(
                "nothing is pulled, since {} {obstacle}: {way_out}",
                directory.display()
            )));
        }
        for name in strays.iter().chain(&comparison.differing).filter(|name| placing::holds(directory, name)) {
            fs::remove_file(directory.join(name)).with_context(|| self.unwritable())?;
        }
        if !strays.is_empty() {
            note(format!("removed from {}: {}", directory.display(), some_of(strays.iter())));
        }
        let mut missing = placing::unpack(&archive, directory, &comparison.present)?;
        if self.attempt.outputs_left_out.is_empty()
            && let Some(left_out) = placing::left_out(&archive)?
        {
            missing.push(format!("some outputs are only on node {}: {left_out}", self.attempt.node));
        }
        Ok(Fetched::Files { missing })
    }
}
