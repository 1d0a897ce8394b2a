//! `ctl submit`.

mod commits;
pub(crate) mod environment;
mod flags;
mod links;
mod scripts;
mod snapshot;

pub use flags::{Flags, ShellFlags};

use crate::cluster;
use crate::commands::{logs, results, wait};
use crate::daemon::telemetry::SubmitSpan;
use crate::local::Home;
use crate::output::failure::{mistake, misuse};
use crate::output::{self, note, stdout};
use anyhow::Result;
use berth_client::Client;
use berth_client::Id;
use berth_model::text::plural;
use berth_proto::v1::{self, Target};
use berth_spec::{Diagnostic, Draft, MAX_FILE_BYTES, Plan, Submission};
use environment::{ThisMachine, read_text};
use serde_json::json;
use std::path::Path;

/// A message has room for the job file and the environment too.
const _: () = assert!(berth_spec::MAX_JOB_BYTES + (8 << 20) <= berth_proto::MAX_MESSAGE_BYTES);
const UPLOADS_AGAIN: usize = 3;

fn read_job_file(path: &Path) -> Result<String> {
    let text = if path == Path::new("-") {
        read_text(std::io::stdin(), MAX_FILE_BYTES)
    } else {
        std::fs::File::open(path).and_then(|file| read_text(file, MAX_FILE_BYTES))
    };
    text.map_err(|error| misuse(format!("can't read the job file {}: {error}", path.display())))
}

fn stray_argument(flags: &Flags) -> anyhow::Error {
    let word = flags.script.first().map_or("", String::as_str);
    let is_named_like_a_script = [".sbatch", ".slurm", ".sh"].iter().any(|ending| word.ends_with(ending));
    let way_out = if word.ends_with(".yaml") || word.ends_with(".yml") {
        "a job file needs `-f` in front"
    } else if flags.fields.has_command() {
        "the job has its command already, so quote all of that, or put all of it after `--`"
    } else if is_named_like_a_script && !Path::new(word).exists() {
        "there is no such script"
    } else {
        "a command goes after `--`, or in `--run '…'`, and a script starts with `#!`"
    };
    misuse(format!("unexpected argument `{word}`: {way_out}"))
}

async fn prepare(flags: &Flags) -> Result<(Draft, Submission)> {
    let file = flags.file.as_deref().map(|path| read_job_file(path).map(|text| (path, text))).transpose()?;
    let mut draft = Draft::default();
    let build = |draft: &mut Draft| {
        if let Some((path, text)) = &file {
            draft.load(&path.to_string_lossy(), text)?;
        }
        flags.fields.lay_over(draft)?;
        if flags.script.is_empty() {
            draft.find_slurm_script(&ThisMachine).map(Some)
        } else if flags.fields.run.is_some() {
            Ok(None)
        } else {
            draft.set_script(&[&flags.script[..], &flags.fields.command].concat(), &ThisMachine)
        }
    };
    let notes = build(&mut draft).map_err(|error| mistake(&draft.sources, &error))?;
    for remark in notes.ok_or_else(|| stray_argument(flags))?.iter() {
        note(draft.sources.note(remark));
    }
    if let Some(stem) = file.and_then(|(path, _)| path.file_stem()).filter(|stem| *stem != "-") {
        draft.default_name(&stem.to_string_lossy());
    }
    // A dry run asks no cluster, and any number does for it.
    let resolve = async |name: &str| {
        if flags.dry_run {
            Ok(1)
        } else {
            Id::Name(name.to_owned()).job(&cluster::connect_or_start(flags.simulate_gpus).await?).await
        }
    };
    draft.resolve_dependencies(resolve).await?;
    let submission = draft.finish(&ThisMachine).map_err(|error| mistake(&draft.sources, &error))?;
    for warning in submission.warnings.iter() {
        note(draft.sources.warning(warning));
    }
    Ok((draft, submission))
}

pub async fn queue(flags: &Flags, interactive: bool) -> Result<(Client, Target, Plan)> {
    let span = SubmitSpan::begin();
    let (draft, submission) = prepare(flags).await?;
    let plan = &submission.plan;
    let job_file = draft.sources.as_written();
    let secrets = environment::secrets(&plan.spec, &[&submission.json(), &job_file])
        .map_err(|error| mistake(&draft.sources, &error))?;
    let workdir = plan.point(1)?.workdir.filter(|_| !plan.spec.workdir_varies()).unwrap_or(".".to_owned());
    plan.spec.run.iter().filter_map(|run| scripts::warning(run, workdir.as_ref())).for_each(note);
    let snapshot = plan.spec.sync.then(|| snapshot::Snapshot::take(&std::path::absolute(&workdir)?)).transpose()?;
    let mut environment = environment::capture(&plan.spec, secrets)?;
    environment.links = links::to_metric_files(plan, &environment::directory()?)?;
    if plan.spec.sync || flags.reuse.is_some() {
        environment.git_commits = commits::by_workdir(plan).await?;
    }
    let mut request = v1::SubmitRequest {
        snapshot_sha256: snapshot.as_ref().map(|snapshot| snapshot.sha256.clone()).unwrap_or_default(),
        interactive,
        traceparent: span.traceparent(),
        key: berth_host::random_id()?,
        job_json: String::new(),
        job_file,
        environment: Some(environment),
        user: berth_host::user_name(),
        allow_unplaceable: flags.allow_unplaceable,
        reuse: None,
    };
    let client = cluster::connect_to_submit(flags.simulate_gpus).await?;
    if let Some(old) = &flags.reuse {
        request.reuse = Some(old.job(&client).await?);
    }
    if let Some(snapshot) = &snapshot {
        snapshot.upload(&client).await?;
    }
    // Only a controller that is certain of it says that a job wasn't made.
    let mut is_in_doubt = false;
    let submit = async |mut api: berth_client::Api| {
        let whole = || v1::SubmitRequest { job_json: submission.json(), ..request.clone() };
        let mut answer = api.submit(whole()).await;
        // A removal of other jobs may have just taken the synced directory.
        for _ in 0..UPLOADS_AGAIN {
            let is_missing = answer.as_ref().is_err_and(|status| status.code() == tonic::Code::FailedPrecondition);
            let Some(snapshot) = snapshot.as_ref().filter(|_| is_missing) else { break };
            snapshot.upload(&client).await?;
            answer = api.submit(whole()).await;
        }
        is_in_doubt |= answer.as_ref().is_err_and(berth_client::leaves_doubt);
        Ok(answer?.into_inner())
    };
    let response = client.call(submit).await;
    let response = response.inspect_err(|_| {
        if is_in_doubt {
            note("note: the job may have been queued all the same: look at `ctl jobs` before you submit it again");
        }
    })?;
    if let Some(refusal) = response.refusal {
        let has_no_gpus = client.is_local() && refusal.lacks_any_gpu;
        let hint = if has_no_gpus {
            "to try Berth without a GPU, add `--simulate-gpus 4`; to run without one, `--gpus 0`"
        } else {
            &refusal.hint
        };
        return Err(mistake(
            &draft.sources,
            &Diagnostic::new(plan.spec.span_of(&refusal.field), &refusal.message).hint(hint),
        ));
    }
    span.end(response.job);
    if flags.simulate_gpus.is_none() && client.is_local() && Home::find()?.simulated_gpus().is_some() {
        note("note: this machine's own cluster has simulated GPUs; after `ctl down` it starts with the real ones");
    }
    if let Some(old) = request.reuse {
        let why =
            if response.why_none_reused.is_empty() { String::new() } else { format!(": {}", response.why_none_reused) };
        note(format!("reused {} of {} from job {old}{why}", response.reused_points, plural(plan.total(), "point")));
    }
    Ok((client, Target { job: response.job, point: None }, submission.plan))
}

pub async fn submit(flags: Flags) -> Result<u8> {
    if flags.dry_run {
        let (_, Submission { plan, .. }) = prepare(&flags).await?;
        flags.reuse.as_ref().inspect(|_| {
            note("note: --dry-run asks no cluster, so it lists the points that --reuse would take over too")
        });
        return list_points(&plan, flags.json).map(|()| 0);
    }
    let (client, target, plan) = queue(&flags, false).await?;
    if !flags.wait && !flags.follow {
        return Ok(crate::output::line(target).map(|()| 0)?);
    }
    let attach = async {
        note(format!(
            "submitted job {target}{}",
            if plan.spec.is_sweep { format!(", with {}", plural(plan.total(), "point")) } else { String::new() }
        ));
        if flags.follow {
            let end = logs::follow_job(&client, target).await?;
            wait::state_answer(&client, target, &end).await;
            return Ok(wait::conclude(target, &end));
        }
        let end = wait::with_progress(&client, target).await?;
        results::print_default(&client, target, flags.json).await?;
        Ok(wait::conclude_unseen(target, &end))
    };
    wait::until_interrupted(target, attach).await
}

fn list_points(plan: &Plan, as_json: bool) -> Result<()> {
    let names = plan.spec.param_names();
    let points = (1..=plan.total())
        .map(|point| (point, plan.params(point), plan.lanes()[plan.lane_of(point)].request.total_gpus()));
    if as_json {
        let describe = |(point, params, gpus): (u32, berth_spec::Params, u32)| {
            let params: serde_json::Map<_, _> =
                params.iter().map(|(name, value)| (name.to_owned(), value.into())).collect();
            json!({"point": point, "gpus": gpus, "params": params})
        };
        output::json_array(&mut stdout(), points.map(describe))?;
    } else {
        let rows = points.map(|(point, params, gpus)| {
            let values = names.iter().map(|name| params.get(name).unwrap_or("-").to_owned());
            [point.to_string()].into_iter().chain(values).chain([gpus.to_string()]).collect()
        });
        output::table(&mut stdout(), &[&["point"], &names[..], &["gpus"]].concat(), rows)?;
    }
    let chosen = if plan.search().is_some() { ", of which the search runs only some" } else { "" };
    note(format!(
        "{}{chosen}{}",
        plural(plan.total(), "point"),
        if plan.spec.has_warmup() { ", after a warm-up" } else { "" }
    ));
    Ok(())
}
