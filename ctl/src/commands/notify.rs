//! `ctl notify`.

use crate::cluster;
use crate::commands::login::ask_for_secret;

use crate::output::{self, json_text, note, or_dash, stdout, timestamp};
use anyhow::{Result, bail};
use berth_client::Client;
use berth_proto::v1::{self, Destination, change_destination_request::Change, destination::Kind};
use clap::Subcommand;
use serde_json::json;
use std::time::{Duration, Instant};

/// It is a little longer than the controller waits for an answer.
const TEST_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Subcommand)]
pub enum Command {
    /// Name a destination, or replace it. For a webhook, print the secret that signs its messages
    Add {
        name: String,
        /// It is never shown again. `-` reads it from standard input, where other users can't see it
        url: String,
        /// [default: by the URL's host, and otherwise webhook]
        #[arg(long, value_parser = ["slack", "discord", "ntfy", "webhook"], ignore_case = true)]
        kind: Option<String>,
        /// Also tell it of unreachable nodes and unhealthy GPUs
        #[arg(long)]
        faults: bool,
    },
    /// List the destinations, and how their last message has fared
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Send a message there, and say whether it has arrived
    Test { name: String },
    /// Forget a destination, and the messages that wait for it
    Remove { name: String },
}

fn kind_of(url: &str) -> Kind {
    let url = reqwest::Url::parse(url).ok();
    match url.as_ref().and_then(|url| url.host_str()).unwrap_or_default() {
        "hooks.slack.com" => Kind::Slack,
        "discord.com" | "discordapp.com" => Kind::Discord,
        "ntfy.sh" => Kind::Ntfy,
        _ => Kind::Webhook,
    }
}

async fn change(client: &Client, change: Change, destination: Destination, url: String) -> Result<String> {
    let key = berth_host::random_id()?;
    let request = v1::ChangeDestinationRequest { change: change.into(), destination: Some(destination), url, key };
    client.call(async |mut api| Ok(api.change_destination(request.clone()).await?.into_inner().secret)).await
}

async fn list(client: &Client) -> Result<Vec<Destination>> {
    let request = v1::ListDestinationsRequest {};
    client.call(async |mut api| Ok(api.list_destinations(request).await?.into_inner().destinations)).await
}

async fn test(client: &Client, name: String) -> Result<()> {
    let find = async || anyhow::Ok(list(client).await?.into_iter().find(|it| it.name == name).unwrap_or_default());
    let (before, began) = (find().await?, Instant::now());
    change(client, Change::Test, Destination { name: name.clone(), ..Default::default() }, String::new()).await?;
    loop {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let now = find().await?;
        let is_overdue = began.elapsed() > TEST_TIMEOUT;
        if now.last_sent_at_ms > before.last_sent_at_ms && now.problem.is_empty() {
            note(format!("{name} has taken the message"));
            return Ok(());
        } else if !now.problem.is_empty() && (now.problem != before.problem || is_overdue) {
            bail!("{name} hasn't taken the message: {}", now.problem);
        } else if is_overdue {
            bail!("the message is still on its way: `ctl notify list` will show how it has fared");
        }
    }
}

pub async fn notify(command: Command) -> Result<()> {
    let client = cluster::connect().await?;
    match command {
        Command::Add { name, url, kind, faults } => {
            let url = if url == "-" { ask_for_secret("URL: ")? } else { url }.trim().to_owned();
            let kind = kind.and_then(|word| Kind::from_str_name(&format!("KIND_{}", word.to_uppercase())));
            let kind = kind.unwrap_or_else(|| kind_of(&url));
            let destination =
                Destination { name: name.clone(), kind: kind.into(), gets_faults: faults, ..Default::default() };
            let secret = change(&client, Change::Add, destination, url).await?;
            if !secret.is_empty() {
                output::line(secret)?;
            }
            note(format!(
                "jobs with `notify: {name}` now report there, as {}; to try it: ctl notify test {name}",
                kind.word()
            ));
        }
        Command::Test { name } => test(&client, name).await?,
        Command::Remove { name } => {
            change(&client, Change::Remove, Destination { name, ..Default::default() }, String::new()).await?;
        }
        Command::List { json: true } => {
            let describe = |it: Destination| {
                json!({
                    "name": it.name,
                    "kind": it.kind().word(),
                    "faults": it.gets_faults,
                    "last_sent_at": timestamp(it.last_sent_at_ms),
                    "problem": json_text(&it.problem),
                })
            };
            output::json_array(&mut stdout(), list(&client).await?.into_iter().map(describe))?;
        }
        Command::List { json: false } => {
            let row = |it: Destination| {
                let faults = or_dash(it.gets_faults.then_some("yes"));
                vec![it.name.clone(), it.kind().word(), faults, or_dash(timestamp(it.last_sent_at_ms)), it.problem]
            };
            let header = ["name", "kind", "faults", "last sent", "problem"];
            output::table(&mut stdout(), &header, list(&client).await?.into_iter().map(row))?;
        }
    }
    Ok(())
}
