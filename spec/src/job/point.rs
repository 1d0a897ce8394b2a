//! One point, with every field worked out from its parameters.

use crate::job::members::{MAX_MEMBERS, ServerCopy};
use crate::job::spec::Spec;
use crate::load;
use crate::syntax::diagnostic::{Diagnostic, Result};
use crate::syntax::field::Field;
use crate::syntax::params::Params;
use crate::syntax::units;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(super) const MAX_GPUS: u32 = 1024;
pub(super) const MAX_PORTS: u32 = 64;
const READY_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// What a point asks of a node. Points with equal requests wait in one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Request {
    /// With `nodes` it is for each, and with `servers` it is their sum.
    pub gpus: u32,
    pub nodes: u32,
    /// Those of `servers`, in the order of the members that they are.
    pub copies: Vec<ServerCopy>,
    pub spread: bool,
    /// In lower case.
    pub gpu_model: Option<String>,
    pub gpu_memory_mib: u64,
    /// With it, the one GPU isn't the point's alone.
    pub gpu_share_mib: Option<u64>,
    pub labels: BTreeMap<String, String>,
    pub node: Option<String>,
    /// Empty for any.
    pub gpu_ids: BTreeSet<u32>,
    pub fast_links: bool,
    pub millicpus: u32,
    pub memory_mib: u64,
    pub ports: u32,
    pub exclusive: bool,
    pub power_limit_mw: Option<u32>,
    pub gpu_clock_mhz: Option<u32>,
}

impl Request {
    /// What stays the same for as long as a shared server runs.
    pub(crate) fn without_settings(&self) -> Request {
        Request { power_limit_mw: None, gpu_clock_mhz: None, ..self.clone() }
    }
}

/// When and how a point is stopped.
#[derive(Clone, Debug)]
pub struct Limits {
    pub timeout: Option<Duration>,
    pub stop_signal: i32,
    pub stop_grace: Duration,

    pub retries: u32,
}

#[derive(Clone, Debug)]
pub struct Point {
    pub params: Params,
    pub request: Request,
    pub limits: Limits,
    /// Relative to the submitter's directory.
    pub workdir: Option<String>,
    pub image: Option<String>,
    /// There is one for each of [`Spec::servers`].
    pub servers: Vec<ServerSettings>,
    pub mounts: Vec<Mount>,
    pub load: Option<Box<load::Settings>>,
}

#[derive(Clone, Debug)]
pub struct ServerSettings {
    pub image: Option<String>,
    pub ready_timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct Mount {
    /// Relative to the submitter's directory.
    pub host: String,
    pub container: String,
    pub read_only: bool,
}

impl Point {
    pub(crate) fn new(spec: &Spec, params: Params) -> Result<Point> {
        let limits = Limits { timeout: None, stop_signal: 15, stop_grace: Duration::from_secs(10), retries: 0 };
        let request = Request { gpus: 1, nodes: 1, ports: 1, ..Request::default() };
        let (workdir, image, servers, mounts) = Default::default();
        let load = spec.load.as_ref().map(|load| load::parse(&load.node, &params)).transpose()?.map(Box::new);
        let mut point = Point { params, request, limits, workdir, image, servers, mounts, load };
        spec.fields.iter().try_for_each(|(name, field)| point.set(name, field))?;
        for server in &spec.servers {
            let image = server.image.as_ref().map(|field| field.value(&point.params, image_name));
            let timeout =
                server.ready_timeout.as_ref().map(|field| field.value(&point.params, units::positive_duration));
            point.servers.push(ServerSettings {
                image: image.unwrap_or(Ok(point.image.clone()))?,
                ready_timeout: timeout.unwrap_or(Ok(READY_TIMEOUT))?,
            });
        }
        if spec.has_named_servers() {
            point.add_copies(spec)?;
        }
        point.check_members(spec)?;
        point.check_request(spec)?;
        point.check_share(spec)?;
        point.check_places(spec)?;
        Ok(point)
    }

    pub(crate) fn set(&mut self, name: &str, field: &Field) -> Result<()> {
        let Point { params, request, limits, .. } = self;
        let text = || Ok::<_, Diagnostic>(Some(field.expand(params)?).filter(|text| !text.is_empty()));
        let whole = |most| field.value(params, |text| units::whole(text, 0, most));
        match name {
            "gpus" => request.gpus = whole(MAX_GPUS)?,
            "nodes" => request.nodes = field.value(params, |text| units::whole(text, 1, MAX_MEMBERS))?,
            "spread" => request.spread = field.value(params, units::boolean)?,
            "gpu_model" => request.gpu_model = text()?.map(|model| model.to_lowercase()),
            "gpu_memory" => request.gpu_memory_mib = field.value(params, units::mebibytes)?,
            "gpu_share" => request.gpu_share_mib = field.value(params, |text| unless_empty(text, share))?,
            "labels" => drop(request.labels.insert(field.name.clone(), field.expand(params)?)),
            "node" => request.node = text()?,
            "gpu_ids" => request.gpu_ids.extend(field.value(params, gpu_ids)?),
            "interconnect" => request.fast_links = field.value(params, is_fast)?,
            "cpus" => {
                request.millicpus = field.value(params, |text| units::thousandths(text).ok_or("a number".into()))?
            }
            "memory" => request.memory_mib = field.value(params, units::mebibytes)?,
            "ports" => request.ports = whole(MAX_PORTS)?,
            "exclusive" => request.exclusive = field.value(params, units::boolean)?,
            "power_limit" => request.power_limit_mw = field.value(params, |text| unless_empty(text, milliwatts))?,
            "gpu_clock" => request.gpu_clock_mhz = field.value(params, |text| unless_empty(text, megahertz))?,
            "image" => self.image = field.value(params, image_name)?,
            "mounts" => self.mounts.push(field.value(params, mount)?),
            "workdir" => self.workdir = text()?,
            "timeout" => limits.timeout = field.value(params, |text| unless_empty(text, units::positive_duration))?,
            "stop_signal" => limits.stop_signal = field.value(params, units::signal)?,
            "stop_grace" => limits.stop_grace = field.value(params, units::duration)?,
            "retries" => limits.retries = whole(1000)?,
            _ => return Err(Diagnostic::new(field.span, format!("unknown field `{name}`"))),
        }
        Ok(())
    }

    fn check_places(&self, spec: &Spec) -> Result<()> {
        let leaves = |workdir: &String| workdir.starts_with('/') || workdir.split('/').any(|part| part == "..");
        if !self.mounts.is_empty() && !spec.has_image() {
            Err(Diagnostic::new(spec.span_of("mounts"), "`mounts` is for a container")
                .hint("add `image`, or remove it"))
        } else if spec.sync && spec.workdir_varies() && self.workdir.as_ref().is_some_and(leaves) {
            Err(Diagnostic::new(
                spec.span_of("workdir"),
                "`sync` ships one directory, but `workdir` varies outside this one",
            )
            .hint("submit from a directory that holds them all, and give relative paths"))
        } else {
            Ok(())
        }
    }

    fn check_share(&self, spec: &Spec) -> Result<()> {
        let Point { params, request, .. } = self;
        let (field, cause) = match request {
            Request { gpu_share_mib: None, .. } => return Ok(()),
            Request { gpus: 0 | 2.., .. } => ("gpus", format!("is a part of one GPU, but `gpus` is {}", request.gpus)),
            Request { power_limit_mw: Some(_), .. } => {
                ("power_limit", "leaves the GPU to others too, whom `power_limit` would slow".to_owned())
            }
            Request { gpu_clock_mhz: Some(_), .. } => {
                ("gpu_clock", "leaves the GPU to others too, whom `gpu_clock` would slow".to_owned())
            }
            Request { exclusive: true, .. } => ("exclusive", "leaves room for others, and `exclusive` none".to_owned()),
            _ => return Ok(()),
        };
        Err(Diagnostic::new(spec.span_of(field), format!("`gpu_share` {cause}{}", params.clause()))
            .hint(format!("remove `{field}` or `gpu_share`")))
    }

    fn check_request(&self, spec: &Spec) -> Result<()> {
        let Point { params, request, .. } = self;
        if !request.gpu_ids.is_empty() && request.gpu_ids.len() < request.gpus as usize {
            let wanted = berth_model::text::plural(request.gpus, "GPU");
            let listed = request.gpu_ids.len();
            let message = format!("the job needs {wanted}{}, but `gpu_ids` lists only {listed}", params.clause());
            return Err(Diagnostic::new(spec.span_of("gpu_ids"), message).hint("list more, or lower `gpus`"));
        }
        let settings = [("power_limit", request.power_limit_mw), ("gpu_clock", request.gpu_clock_mhz)];
        match settings.iter().find(|(_, value)| value.is_some() && request.gpus == 0) {
            Some((name, _)) => {
                Err(Diagnostic::new(spec.span_of(name), format!("`{name}` needs a GPU, but `gpus` is 0"))
                    .hint(format!("remove `{name}`")))
            }
            None => Ok(()),
        }
    }
}

type Parsed<T> = std::result::Result<T, String>;

/// Lets a sweep leave a setting alone in some of its points, with `${watts:-}` or the value `none`.
fn unless_empty<T>(text: &str, parse: fn(&str) -> Parsed<T>) -> Parsed<Option<T>> {
    if matches!(text, "" | "none") { Ok(None) } else { parse(text).map(Some) }
}

fn image_name(text: &str) -> Parsed<Option<String>> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c)) && !text.contains("..");
    is_plain
        .then(|| Some(text.to_owned()).filter(|name| !name.is_empty()))
        .ok_or_else(|| "a name such as `vllm/vllm-openai:v0.10.0`".into())
}

fn mount(text: &str) -> Parsed<Mount> {
    match text.split(':').collect::<Vec<_>>()[..] {
        [host, container, ref mode @ ..]
            if !host.is_empty()
                && !host.starts_with('~')
                && container.starts_with('/')
                && matches!(mode, [] | ["ro" | "rw"]) =>
        {
            Ok(Mount { host: host.to_owned(), container: container.to_owned(), read_only: mode == ["ro"] })
        }
        _ => {
            Err("`HOST:CONTAINER` or `HOST:CONTAINER:ro`, with an absolute path in the container, and `$HOME` for `~`"
                .into())
        }
    }
}

fn gpu_ids(text: &str) -> Parsed<Vec<u32>> {
    let ids = text.split([',', ' ']).filter(|id| !id.is_empty()).map(|id| id.parse().ok());
    ids.collect::<Option<_>>().ok_or_else(|| "GPU indexes, such as `[0, 1]`".into())
}

fn is_fast(text: &str) -> Parsed<bool> {
    if matches!(text, "any" | "fast") { Ok(text == "fast") } else { Err("`any` or `fast`".into()) }
}

fn share(text: &str) -> Parsed<u64> {
    units::mebibytes(text).ok().filter(|mib| *mib > 0).ok_or_else(|| "an amount of GPU memory, such as `10GiB`".into())
}

fn milliwatts(text: &str) -> Parsed<u32> {
    units::thousandths(text.trim_end_matches(['W', 'w']))
        .filter(|limit| *limit > 0)
        .ok_or_else(|| "watts, such as `250`".into())
}

fn megahertz(text: &str) -> Parsed<u32> {
    units::whole(text.to_ascii_lowercase().trim_end_matches("mhz").trim(), 1, 100_000)
        .map_err(|_| "MHz, such as `1410`".into())
}
