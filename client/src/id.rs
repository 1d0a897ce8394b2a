//! Jobs and points as people give them: `12`, `12.7`, `llama`, `llama.7` or `last`.

use crate::retry::{BadRequest, Client};
use anyhow::Result;
use berth_host::user_name;
use berth_proto::v1::{FindJobRequest, Target};
use std::str::FromStr;

const LAST: &str = "last";

#[derive(Clone)]
pub enum Id {
    Number(Target),
    Name(String),
}

impl FromStr for Id {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Id, Self::Err> {
        let (job, point) = text.split_once('.').map_or((text, None), |(job, point)| (job, Some(point)));
        match (job.parse(), point.map(str::parse).transpose()) {
            (Ok(job), Ok(point)) => Ok(Id::Number(Target { job, point })),
            _ if text.contains(char::is_alphabetic) => Ok(Id::Name(text.to_owned())),
            _ => {
                Err("an id is a job's number, such as 12, or a point's, such as 12.7; a job's name and `last` work too")
            }
        }
    }
}

impl Id {
    /// For arguments that can't be a point.
    pub fn parse_job(text: &str) -> Result<Id, &'static str> {
        match text.parse()? {
            Id::Number(Target { point: Some(_), .. }) => Err("give the number of a whole job, such as 12"),
            id => Ok(id),
        }
    }

    pub async fn target(&self, client: &Client) -> Result<Target> {
        let text = match self {
            Id::Number(target) => return Ok(*target),
            Id::Name(text) => text,
        };
        // The whole text goes first, since a job may be called `llama-3.1`.
        let as_point = text.rsplit_once('.').and_then(|(name, point)| Some((name, Some(point.parse().ok()?))));
        for (name, point) in [(&text[..], None)].into_iter().chain(as_point) {
            let request = FindJobRequest { name: if name == LAST { "" } else { name }.to_owned(), user: user_name() };
            match client.call(async |mut api| Ok(api.find_job(request.clone()).await?.into_inner().job)).await? {
                0 if name == LAST => {
                    return Err(BadRequest("you have no job yet, so there is no `last`".to_owned()).into());
                }
                0 => {}
                job => return Ok(Target { job, point }),
            }
        }
        Err(BadRequest(format!("none of your jobs is called `{text}`: `ctl jobs --all` lists their ids and names"))
            .into())
    }

    pub async fn job(&self, client: &Client) -> Result<u64> {
        match self.target(client).await? {
            Target { job, point: None } => Ok(job),
            point => Err(BadRequest(format!("{point} is a point: give a whole job")).into()),
        }
    }
}
