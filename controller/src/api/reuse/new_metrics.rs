//! Reads the metrics that an old run didn't have from its stored log and outputs.

use crate::storage::logs::{Logs, View, outputs_name};

use anyhow::Result;
use berth_metric_files::{Finding, Source, without_value};
use berth_model::{Attempt, LogId};
use berth_spec::claim::Variables;
use berth_spec::{Metric, MetricRegex, MetricScanner, MetricSource};
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// What a run has left reaches the controller a moment after its end.
const TIMEOUT: Duration = Duration::from_secs(10);
const LOOK_AGAIN: Duration = Duration::from_millis(100);

pub struct Reader<'a> {
    logs: &'a Logs,
    metrics: &'a [&'a Metric],
    regexes: Vec<MetricRegex>,
    deadline: Instant,
}

impl<'a> Reader<'a> {
    pub fn new(logs: &'a Logs, metrics: &'a [&'a Metric]) -> Result<Self> {
        let regexes = MetricRegex::compile_all(metrics.iter().filter_map(|metric| metric.regex()))?;
        Ok(Reader { logs, metrics, regexes, deadline: Instant::now() + TIMEOUT })
    }

    /// Each `file` metric as the old point would have looked for it, or the finding that it can't be known.
    pub fn files(&self, variables: &Variables<'_>) -> Vec<Result<Source, Finding>> {
        let source = |metric: &&Metric| {
            let MetricSource::File { glob, key } = &metric.source else { return None };
            let source =
                variables.within_outputs(glob, key).map(|(glob, key)| Source { name: metric.name.clone(), glob, key });
            Some(
                source
                    .ok_or_else(|| without_value(&metric.name, "its `file` has a variable that only the old run knew")),
            )
        };
        self.metrics.iter().filter_map(source).collect()
    }

    pub async fn read(&self, attempt: &Attempt, files: Vec<Result<Source, Finding>>) -> Result<Vec<Finding>> {
        let mut findings = self.scan_log(attempt).await?;
        let mut sources = Vec::new();
        for file in files {
            match file {
                Ok(source) => sources.push(source),
                Err(finding) => findings.push(finding),
            }
        }
        if !sources.is_empty() {
            findings.extend(self.read_outputs(attempt, sources).await?);
        }
        Ok(findings)
    }

    async fn scan_log(&self, attempt: &Attempt) -> Result<Vec<Finding>> {
        let mut scanner = MetricScanner::new(self.regexes.iter().cloned());
        let mut offset = 0;
        if scanner.is_empty() {
            return Ok(Vec::new());
        }
        let log = loop {
            let log = self.logs.view(LogId::Run(attempt.id)).await?;
            if log.is_complete || log.length >= attempt.members.first().run_log_bytes() {
                break log;
            } else if !self.wait().await {
                let cause = "the reused run's log isn't stored whole";
                return Ok(scanner.values().map(|(name, _)| without_value(name, cause)).collect());
            }
        };
        while let Some(chunk) = log.next(&mut offset).await? {
            scanner.feed(&chunk);
        }
        scanner.finish();
        Ok(scanner.values().map(|(name, value)| (name.to_owned(), value)).collect())
    }

    async fn stored_outputs(&self, attempt: &Attempt) -> Result<Option<View>> {
        loop {
            let archive = self.logs.view_archive(outputs_name(attempt.id)).await?;
            if archive.is_complete {
                return Ok(Some(archive));
            } else if !attempt.members.first().outputs.is_shipped || !self.wait().await {
                return Ok(None);
            }
        }
    }

    async fn read_outputs(&self, attempt: &Attempt, sources: Vec<Source>) -> Result<Vec<Finding>> {
        let Some(archive) = self.stored_outputs(attempt).await? else {
            let cause = "no output directory of the reused run is stored, and files elsewhere may have changed";
            return Ok(sources.iter().map(|source| without_value(&source.name, cause)).collect());
        };
        let mut copy = self.logs.upload_archive()?;
        let mut offset = 0;
        while let Some(chunk) = archive.next(&mut offset).await? {
            copy.append(chunk).await?;
        }
        let file = copy.reopen()?;
        Ok(tokio::task::spawn_blocking(move || berth_metric_files::read_archive(&file, &sources)).await??)
    }

    /// Whether there is time for another look.
    async fn wait(&self) -> bool {
        let has_time = Instant::now() < self.deadline;
        if has_time {
            sleep(LOOK_AGAIN).await;
        }
        has_time
    }
}
