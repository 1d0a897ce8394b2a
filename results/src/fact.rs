//! What a row says besides its parameters and metrics.

#[derive(Clone, Copy, PartialEq)]
pub enum Fact {
    Id,
    State,
    Node,
    GpuModel,
    GpuIds,
    Driver,
    PowerLimitW,
    PeakTemperatureC,
    MeanClockMhz,
    GitCommit,
    Warnings,
    Reason,
    Job,
    Point,
    Repeat,
    StartedAt,
    ReusedFrom,
}

impl Fact {
    /// They are in the order of their columns.
    pub const ALL: [Fact; 17] = [
        Fact::Id,
        Fact::State,
        Fact::Node,
        Fact::GpuModel,
        Fact::GpuIds,
        Fact::Driver,
        Fact::PowerLimitW,
        Fact::PeakTemperatureC,
        Fact::MeanClockMhz,
        Fact::GitCommit,
        Fact::Warnings,
        Fact::Reason,
        Fact::Job,
        Fact::Point,
        Fact::Repeat,
        Fact::StartedAt,
        Fact::ReusedFrom,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Fact::Id => "id",
            Fact::State => "state",
            Fact::Node => "node",
            Fact::GpuModel => "gpu_model",
            Fact::GpuIds => "gpu_ids",
            Fact::Driver => "driver",
            Fact::PowerLimitW => "power_limit_w",
            Fact::PeakTemperatureC => "peak_temperature_c",
            Fact::MeanClockMhz => "mean_clock_mhz",
            Fact::GitCommit => "git_commit",
            Fact::Warnings => "warnings",
            Fact::Reason => "reason",
            Fact::Job => "job",
            Fact::Point => "point",
            Fact::Repeat => "repeat",
            Fact::StartedAt => "started_at",
            Fact::ReusedFrom => "reused_from",
        }
    }
}
