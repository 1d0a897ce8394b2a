//! `ctl users` and `ctl usage`.

use crate::cluster;
use crate::output::failure::misuse;
use crate::output::{self, json_number, json_text, note, readable, stdout};
use anyhow::{Context, Result};
use berth_client::Api;
use berth_model::text::plural;
use berth_proto::v1::{self, change_user_request::Change};
use clap::{Args, Subcommand};
use serde_json::json;

#[derive(Subcommand)]
pub enum Command {
    /// Add a user, and print their token. It can't be shown again
    Add(Flags),
    /// Change a user's account or cap. Jobs that are queued keep their account
    Update(Flags),
    /// List the users
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Revoke a user's token at once. What runs goes on, and nothing more of their jobs starts
    Remove { name: String },
    /// Replace a user's token, and print the new one. Their jobs stay theirs
    Rotate { name: String },
    /// Replace the admin token, and print the new one. Each controller writes it to its admin.token
    RotateAdminToken,
    /// Replace the agents' join token, and print the new one. Jobs run on while agents wait for it
    RotateJoinToken,
}

#[derive(Args)]
pub struct Flags {
    name: String,
    /// The account under which an agent that is root runs their jobs
    #[arg(long, value_name = "ACCOUNT")]
    unix: Option<String>,
    /// The most GPUs that they may hold at once, or `none`
    #[arg(long, value_name = "N", value_parser = cap)]
    max_gpus: Option<Cap>,
}

#[derive(Clone, Copy)]
struct Cap(Option<u32>);

fn cap(text: &str) -> Result<Cap, &'static str> {
    if text == "none" {
        Ok(Cap(None))
    } else {
        text.parse().map(|most| Cap(Some(most))).map_err(|_| "use a number, or `none`")
    }
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

pub async fn users(command: Command) -> Result<()> {
    let client = cluster::connect().await?;
    let key = berth_host::random_id()?;
    let list = || client.call(async |mut api| Ok(api.list_users(v1::ListUsersRequest {}).await?.into_inner().users));
    let change = async |change: Change, user| {
        let request = v1::ChangeUserRequest { change: change.into(), user: Some(user), key: key.clone() };
        client.call(async |mut api: Api| Ok(api.change_user(request.clone()).await?.into_inner())).await
    };
    match command {
        Command::Add(Flags { name, unix, max_gpus }) => {
            let user =
                v1::User { name, unix_account: unix.unwrap_or_default(), max_gpus: max_gpus.and_then(|cap| cap.0) };
            output::line(change(Change::Add, user.clone()).await?.token)?;
            if user.unix_account.is_empty() {
                note(format!(
                    "note: agents that run as root refuse {0}'s jobs until `ctl users update {0} --unix ACCOUNT`",
                    user.name
                ));
            }
        }
        Command::Update(Flags { unix: None, max_gpus: None, .. }) => {
            return Err(misuse("say what to change: --unix or --max-gpus"));
        }
        Command::Update(Flags { name, unix, max_gpus }) => {
            let old = list().await?.into_iter().find(|user| user.name == name);
            let old = old.with_context(|| format!("there is no user {name}: `ctl users list` lists them"))?;
            let user = v1::User {
                name,
                unix_account: unix.unwrap_or(old.unix_account),
                max_gpus: max_gpus.map_or(old.max_gpus, |cap| cap.0),
            };
            change(Change::Update, user).await?;
        }
        Command::Remove { name } => {
            if let live @ 1.. =
                change(Change::Remove, v1::User { name: name.clone(), ..Default::default() }).await?.live_jobs
            {
                note(format!(
                    "{name} still has {}, of which nothing more starts: `ctl jobs` lists them, and `ctl cancel` ends them",
                    plural(live, "live job")
                ));
            }
        }
        Command::Rotate { name } => {
            output::line(change(Change::Rotate, v1::User { name, ..Default::default() }).await?.token)?
        }
        Command::RotateAdminToken => {
            let request = v1::RotateAdminTokenRequest { key };
            let rotate = async |mut api: Api| Ok(api.rotate_admin_token(request.clone()).await?.into_inner().token);
            let token = client.call(rotate).await?;
            output::line(&token)?;
            if crate::login::replace_token(token)? {
                note("your saved login has the new token; the old one no longer works");
            } else if !client.is_local() {
                note("the old token no longer works: put the new one in BERTH_TOKEN");
            }
        }
        Command::List { json: true } => {
            let describe = |user: v1::User| json!({"name": user.name, "unix_account": json_text(&user.unix_account), "max_gpus": user.max_gpus});
            output::json_array(&mut stdout(), list().await?.into_iter().map(describe))?;
        }
        Command::List { json: false } => {
            let row = |user: v1::User| {
                vec![
                    user.name,
                    or_dash(Some(user.unix_account).filter(|name| !name.is_empty())),
                    or_dash(user.max_gpus),
                ]
            };
            output::table(&mut stdout(), &["name", "unix account", "max GPUs"], list().await?.into_iter().map(row))?;
        }
        Command::RotateJoinToken => {
            let request = v1::RotateJoinTokenRequest { key };
            output::line(
                client
                    .call(async |mut api| Ok(api.rotate_join_token(request.clone()).await?.into_inner().token))
                    .await?,
            )?;
            note("every node is unreachable until this is in its agent's --token-file, which needs no restart");
        }
    }
    Ok(())
}

pub async fn usage(as_json: bool) -> Result<()> {
    let users = cluster::connect().await?.usage().await?.users.into_iter();
    if as_json {
        let describe = |usage: v1::get_usage_response::Usage| {
            json!({
                "user": usage.user,
                "gpu_hours": usage.gpu_hours,
                "decayed_gpu_hours": usage.decayed_gpu_hours,
                "energy_j": json_number(usage.energy_j),
                "gpus_now": json_number(Some(usage.exact_gpus_now)),
                "max_gpus": usage.max_gpus,
            })
        };
        return Ok(output::json_array(&mut stdout(), users.map(describe))?);
    }
    let row = |usage: v1::get_usage_response::Usage| {
        let [hours, decayed, energy] =
            [Some(usage.gpu_hours), Some(usage.decayed_gpu_hours), usage.energy_j.map(|joules| joules / 3.6e6)]
                .map(readable);
        vec![usage.user, hours, decayed, energy, readable(Some(usage.exact_gpus_now)), or_dash(usage.max_gpus)]
    };
    Ok(output::table(
        &mut stdout(),
        &["user", "GPU-hours", "decayed", "energy kWh", "GPUs now", "max GPUs"],
        users.map(row),
    )?)
}
