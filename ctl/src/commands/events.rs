//! `ctl events` and `ctl usage`, which look back over a period.

use crate::cluster;

use crate::output::failure::misuse;
use crate::output::{self, json_number, json_text, note, or_dash, readable, stdout, timestamp};
use anyhow::Result;
use berth_proto::v1::{self, event_page::Event, get_usage_response::Usage};
use clap::Args;
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use serde_json::json;

#[derive(Args)]
pub struct Flags {
    /// From this time on: 2026-11-01 or 2026-11-01T14:30, in UTC unless it has an offset; or this long ago, such as 7d
    #[arg(long, value_name = "TIME", value_parser = time_ms)]
    since: Option<u64>,
    /// Up to this time, which is left out
    #[arg(long, value_name = "TIME", value_parser = time_ms)]
    until: Option<u64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn time_ms(text: &str) -> Result<u64, &'static str> {
    let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?);
    if let Ok(time) = text.parse::<Timestamp>().or_else(|_| in_utc()) {
        return Ok(time.as_millisecond().max(0) as u64);
    }
    // A bare number may be a year, and `14:30:00` a time of day.
    let ago = berth_spec::units::duration(text).ok().filter(|_| text.ends_with(char::is_alphabetic));
    let ago = ago
        .ok_or("write a date such as 2026-11-01, a time such as 2026-11-01T14:30+01:00, or how long ago, such as 7d")?;
    Ok(berth_host::unix_time_ms().saturating_sub(ago.as_millis() as u64))
}

impl Flags {
    fn check(&self) -> Result<()> {
        match self.since.zip(self.until) {
            Some((since, until)) if since >= until => Err(misuse("--since must be earlier than --until")),
            _ => Ok(()),
        }
    }
}

pub async fn events(flags: Flags) -> Result<()> {
    flags.check()?;
    let request = v1::ListEventsRequest { since_ms: flags.since.unwrap_or(0), until_ms: flags.until };
    let list = async |mut api: berth_client::Api| {
        let mut pages = api.list_events(request).await?.into_inner();
        let mut events = Vec::new();
        while let Some(page) = pages.message().await? {
            events.extend(page.events);
        }
        Ok(events)
    };
    let events = cluster::connect().await?.call(list).await?;
    if flags.json {
        let describe = |Event { time_ms, actor, kind, subject, detail }: Event| json!({"time": timestamp(time_ms), "actor": actor, "kind": kind, "subject": subject, "detail": json_text(&detail)});
        return Ok(output::json_array(&mut stdout(), events.into_iter().map(describe))?);
    }
    let row = |Event { time_ms, actor, kind, subject, detail }: Event| {
        vec![timestamp(time_ms).unwrap_or_default(), actor, kind, subject, detail]
    };
    Ok(output::table(&mut stdout(), &["time", "actor", "kind", "subject", "detail"], events.iter().cloned().map(row))?)
}

pub async fn usage(flags: Flags) -> Result<()> {
    flags.check()?;
    let request = v1::GetUsageRequest { since_ms: flags.since, until_ms: flags.until };
    let found = cluster::connect().await?.call(async |mut api| Ok(api.get_usage(request).await?.into_inner())).await?;
    if let Some(begin) = timestamp(found.records_begin_ms).filter(|_| flags.since < Some(found.records_begin_ms)) {
        note(format!("note: the records begin at {begin}, and nothing earlier is counted"));
    }
    let users = found.users.into_iter();
    if flags.json {
        let describe = |usage: Usage| {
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
    let row = |usage: Usage| {
        let energy_kwh = usage.energy_j.map(|joules| joules / 3.6e6);
        let [hours, decayed, energy] = [Some(usage.gpu_hours), Some(usage.decayed_gpu_hours), energy_kwh].map(readable);
        vec![usage.user, hours, decayed, energy, readable(Some(usage.exact_gpus_now)), or_dash(usage.max_gpus)]
    };
    let header = ["user", "GPU-hours", "decayed", "energy kWh", "GPUs now", "max GPUs"];
    Ok(output::table(&mut stdout(), &header, users.map(row))?)
}

#[test]
fn times_are_read_as_people_write_them_and_never_guessed() {
    for text in ["2026-11-01", "2026-11-01 00:00", "2026-11-01T01:00+01:00", "2026-11-01T00:00:00.000Z"] {
        assert_eq!(time_ms(text), Ok(1_793_491_200_000), "{text}");
    }
    assert!(["2026", "14:30:00", "11/01/2026", "2026-02-30", ""].iter().all(|text| time_ms(text).is_err()));
}
