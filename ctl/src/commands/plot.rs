//! `ctl plot`.

use crate::commands::results::Selection;
use crate::output::failure::misuse;
use crate::output::note;
use anyhow::{Context, Result, anyhow};
use berth_model::text::plural;
use berth_results::{PlotFormat, PlotRequest};
use clap::Args;
use std::path::PathBuf;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    selection: Selection,
    /// A parameter or a metric
    #[arg(short, value_name = "NAME")]
    x: String,
    /// A metric or a parameter
    #[arg(short, value_name = "NAME")]
    y: String,
    /// A line for each value of these. Any other parameter that varies gets its own lines too
    #[arg(long, value_name = "NAME,…")]
    by: Vec<String>,
    /// Give x a log scale
    #[arg(long)]
    log_x: bool,
    /// Give y a log scale
    #[arg(long)]
    log_y: bool,
    /// The file to write, which ends in .svg, .png or .pdf
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub async fn plot(Flags { selection, x, y, by, log_x, log_y, output }: Flags) -> Result<()> {
    let format = match output.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("svg") => PlotFormat::Svg,
        Some("png") => PlotFormat::Png,
        Some("pdf") => PlotFormat::Pdf,
        _ => {
            return Err(misuse(format!("can't tell the format of {}: end it in .svg, .png or .pdf", output.display())));
        }
    };
    let mut results = selection.fetch(false).await?;
    selection.filter.iter().try_for_each(|filter| results.keep_settings_where(filter))?;
    let figure = results.plot(&PlotRequest { x: &x, y: &y, by: &by, log_x, log_y })?;
    let contents = figure.render(format).map_err(|cause| anyhow!("can't draw the figure: {cause}"))?;
    std::fs::write(&output, contents).with_context(|| format!("can't write {}", output.display()))?;
    let failed = results.rows.iter().filter(|row| row.has_failed()).count();
    for (count, why) in [(failed, "that failed"), (figure.left_out, "with no value that these axes can show")] {
        if count > 0 {
            note(format!("note: the plot leaves out {} {why}", plural(count, "row")));
        }
    }
    note(format!("wrote {}", output.display()));
    Ok(())
}
