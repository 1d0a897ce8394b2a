//! `ctl users`.

use crate::cluster;
use crate::commands::policy::{self, Limits};
use crate::output::failure::misuse;
use crate::output::{self, json_text, note, or_dash, stdout};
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
    /// Change a user's account, rights or limits. Jobs that are queued keep their account and timeouts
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
    /// Give them all the rights of the admin, under their own name
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    admin: Option<bool>,
    #[command(flatten)]
    limits: Limits,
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

pub async fn users(command: Command) -> Result<()> {
    let client = cluster::connect().await?;
    let key = berth_host::random_id()?;
    let list = || client.call(async |mut api| Ok(api.list_users(v1::ListUsersRequest {}).await?.into_inner().users));
    let change = async |change: Change, user| {
        let request = v1::ChangeUserRequest { change: change.into(), user: Some(user), key: key.clone() };
        client.call(async |mut api: Api| Ok(api.change_user(request.clone()).await?.into_inner())).await
    };
    match command {
        Command::Add(Flags { name, unix, max_gpus, admin, limits }) => {
            let user = v1::User {
                name,
                unix_account: unix.unwrap_or_default(),
                max_gpus: max_gpus.and_then(|cap| cap.0),
                is_admin: admin.unwrap_or(false),
                policy: Some(limits.over(None)),
            };
            output::line(change(Change::Add, user.clone()).await?.token)?;
            if user.unix_account.is_empty() {
                note(format!(
                    "note: agents that run as root refuse {0}'s jobs until `ctl users update {0} --unix ACCOUNT`",
                    user.name
                ));
            }
        }
        Command::Update(Flags { unix: None, max_gpus: None, admin: None, limits, .. }) if limits.is_empty() => {
            return Err(misuse("say what to change: --unix, --max-gpus, --admin or one of the timeouts"));
        }
        Command::Update(Flags { name, unix, max_gpus, admin, limits }) => {
            let old = list().await?.into_iter().find(|user| user.name == name);
            let old = old.with_context(|| format!("there is no user {name}: `ctl users list` lists them"))?;
            let user = v1::User {
                name,
                unix_account: unix.unwrap_or(old.unix_account),
                max_gpus: max_gpus.map_or(old.max_gpus, |cap| cap.0),
                is_admin: admin.unwrap_or(old.is_admin),
                policy: Some(limits.over(old.policy)),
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
            let describe = |user: v1::User| {
                json!({
                    "name": user.name,
                    "unix_account": json_text(&user.unix_account),
                    "max_gpus": user.max_gpus,
                    "admin": user.is_admin,
                    "limits": policy::own_json(user.policy.unwrap_or_default()),
                })
            };
            output::json_array(&mut stdout(), list().await?.into_iter().map(describe))?;
        }
        Command::List { json: false } => {
            let row = |user: v1::User| {
                vec![
                    user.name,
                    or_dash(Some(user.unix_account).filter(|name| !name.is_empty())),
                    or_dash(user.max_gpus),
                    if user.is_admin { "yes" } else { "-" }.to_owned(),
                    policy::own_words(user.policy.unwrap_or_default()),
                ]
            };
            output::table(
                &mut stdout(),
                &["name", "unix account", "max GPUs", "admin", "own limits"],
                list().await?.into_iter().map(row),
            )?;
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
