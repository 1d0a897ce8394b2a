//! A job's points, numbered and sorted into lanes. A point is computed from its number, never stored.

use crate::job::point::{Point, Request};
use crate::job::search::Search;
use crate::job::server::Server;
use crate::job::spec::Spec;
use crate::sweep::{MAX_POINTS, too_many_points};
use crate::syntax::diagnostic::{Diagnostic, Result};
use crate::syntax::expr::{Expr, Value};
use crate::syntax::json;
use crate::syntax::params::Params;
use crate::syntax::shapes::decimal;
use berth_model::WARMUP_POINT;
use berth_search::{Grid, Links, Series, Step};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

const MAX_LANES: usize = 10_000;
/// A search looks at each of them whenever a point ends.
const MAX_SERIES: usize = 1000;

/// Points that are alike to the scheduler.
#[derive(Debug)]
pub struct Lane {
    pub request: Arc<Request>,
    /// Lanes with the same number can use one server. They differ at most in power limit and clock.
    pub server_group: Option<u32>,
    /// Positions within a round. Empty if the plan has this lane alone.
    positions: Vec<u32>,
}

#[derive(Debug)]
pub struct Plan {
    pub spec: Spec,
    /// How many points `repeat` repeats. A position is a point's index within its round.
    round_len: u32,
    /// The sweep's index for each position, if `where` dropped any.
    kept: Option<Vec<u32>>,
    lanes: Vec<Lane>,
    lane_by_position: Vec<u16>,
    cutoff: Option<Arc<Links>>,
    search: Option<Arc<Grid>>,
}

impl Plan {
    /// Reads a stored job, which [`Plan::from_submitted_json`] or an earlier release has accepted.
    pub fn from_json(json: &str) -> Result<Plan> {
        Plan::new(Spec::parse(&json::parse(json, usize::MAX)?)?)
    }

    pub(crate) fn new(spec: Spec) -> Result<Plan> {
        if spec.sweep.len * u64::from(spec.repeat) > MAX_POINTS.into() {
            return Err(too_many_points(spec.span_of("repeat")));
        }
        let kept = keep(&spec)?;
        let round_len = kept.as_ref().map_or(spec.sweep.len as u32, |kept| kept.len() as u32);
        let mut plan =
            Plan { spec, round_len, kept, lanes: Vec::new(), lane_by_position: Vec::new(), cutoff: None, search: None };
        if let Err(error) = plan.sort_into_lanes() {
            // Where `env` splits the servers past the limit of lanes, a fresh server for each point is right too.
            let agreed_on = plan.spec.server_params().unwrap_or_default().len();
            let listed =
                plan.spec.servers.iter_mut().filter_map(|server| server.per.take()).flat_map(|(listed, _)| listed);
            if BTreeSet::from_iter(listed).len() >= agreed_on {
                return Err(error);
            }
            plan.sort_into_lanes()?;
        }
        plan.cutoff = plan.link_series().map(Arc::new);
        plan.search = plan.spec.search.as_deref().map(|search| plan.lay_out(search)).transpose()?.map(Arc::new);
        Ok(plan)
    }

    pub fn total(&self) -> u32 {
        self.round_len * self.spec.repeat
    }

    pub(crate) fn first_round(&self) -> impl Iterator<Item = Params> {
        (1..=self.round_len).map(|point| self.params(point))
    }

    /// Which round of `repeat` the point belongs to, from 1.
    pub fn round(&self, point: u32) -> u32 {
        point.saturating_sub(1) / self.round_len + 1
    }

    fn position(&self, point: u32) -> usize {
        (point.saturating_sub(1) % self.round_len) as usize
    }

    fn index_at(&self, position: usize) -> u64 {
        self.kept.as_ref().map_or(position as u64, |kept| kept[position].into())
    }

    fn swept_params(&self, point: u32) -> Params {
        self.spec.sweep.point(self.index_at(self.position(point)))
    }

    /// `with` are the parameters that a warm-up changes.
    pub(crate) fn params_with(&self, point: u32, with: &[(&str, &str)]) -> Result<Params> {
        let mut params = self.swept_params(point);
        for (name, value) in with {
            params.set(name, value);
        }
        derive(&self.spec, &mut params)?;
        Ok(params)
    }

    pub fn params(&self, point: u32) -> Params {
        let with = if point == WARMUP_POINT { self.warmup_changes() } else { Vec::new() };
        // Every point's `derive` was evaluated when the plan was made.
        self.params_with(point, &with).unwrap_or_default()
    }

    pub fn point(&self, number: u32) -> Result<Point> {
        if number == WARMUP_POINT {
            return self.warmup_with(number, &self.warmup_changes());
        }
        Point::new(&self.spec, self.params_with(number, &[])?)
    }

    /// The point with the numbers of the parameters in `ranges` in one spelling, since Berth has chosen theirs. Others
    /// stay as the user wrote them: to a program, `1` and `1.0` may differ, as the versions 3.1 and 3.10 do.
    pub fn point_for_comparing(&self, number: u32, ranges: &[&str]) -> Result<Point> {
        let respell = |(name, value): (&str, &str)| {
            let is_decimal = value.contains('.') && !value.contains(['e', 'E']) && decimal(value).is_some();
            let short = value.trim_end_matches('0').trim_end_matches('.');
            let value = if is_decimal && ranges.contains(&name) { short } else { value };
            (name.to_owned(), value.to_owned())
        };
        Point::new(&self.spec, self.params(number).iter().map(respell).collect())
    }

    pub fn lanes(&self) -> &[Lane] {
        &self.lanes
    }

    /// The holder of many plans may put an equal request in its place, so that they share one.
    pub fn only_request_mut(&mut self) -> Option<&mut Arc<Request>> {
        if let [only] = &mut self.lanes[..] { Some(&mut only.request) } else { None }
    }

    pub fn lane_of(&self, point: u32) -> usize {
        self.lane_by_position.get(self.position(point)).map_or(0, |lane| usize::from(*lane))
    }

    /// Points with the same group can use one running server. The warm-up of a node shares none.
    pub fn server_group(&self, point: u32) -> Option<u32> {
        if point == WARMUP_POINT { None } else { self.lanes[self.lane_of(point)].server_group }
    }

    /// Equal for points whose servers are started in the same way, whether or not they share one.
    pub fn server_identity(&self, point: u32) -> String {
        match self.server_group(point) {
            Some(group) => group.to_string(),
            None => format!("{} {}", self.lane_of(point), self.params(point).key(self.spec.params_a_server_may_read())),
        }
    }

    pub fn lane_len(&self, lane: usize) -> u32 {
        if self.lanes.len() == 1 { self.total() } else { self.lanes[lane].positions.len() as u32 * self.spec.repeat }
    }

    /// A lane's points in order, by an index from 0.
    pub fn lane_point(&self, lane: usize, index: u32) -> Option<u32> {
        let positions = &self.lanes[lane].positions;
        (index < self.lane_len(lane)).then(|| match positions.len() as u32 {
            0 => index + 1,
            len => index / len * self.round_len + positions[(index % len) as usize] + 1,
        })
    }

    pub fn cutoff(&self) -> Option<&Arc<Links>> {
        self.cutoff.as_ref()
    }

    pub fn search(&self) -> Option<&Arc<Grid>> {
        self.search.as_ref()
    }

    /// Also finds any field that is wrong for some point, by resolving each distinct set of values once.
    fn sort_into_lanes(&mut self) -> Result<()> {
        let spec = &self.spec;
        let per = spec.server_params();
        let fields = spec.fields.iter().map(|(_, field)| field).chain(spec.servers.iter().flat_map(Server::fields));
        let mut names: BTreeSet<&str> =
            fields.chain(spec.load_fields()).flat_map(|field| field.template.names()).collect();
        names.extend(per.clone().into_iter().flatten());

        let mut lanes = Vec::<Lane>::new();
        let mut lane_by_position = Vec::new();
        let mut by_values = HashMap::new();
        let mut by_identity = BTreeMap::new();
        let mut groups = BTreeMap::new();
        let mut group_of = |point: &Point| {
            let held = point.request.without_settings();
            let next = groups.len() as u32;
            Some(*groups.entry((point.params.key(per.clone()?), held, point.workdir.clone())).or_insert(next))
        };
        let inputs = spec.through_derive(names.clone());
        let mut by_first_alike = vec![None::<u16>; spec.sweep.len as usize];
        for position in 0..if names.is_empty() { 1 } else { self.round_len } {
            let known = &mut by_first_alike
                [spec.sweep.first_alike(self.index_at(position as usize), &|name| inputs.contains(name)) as usize];
            if let Some(lane) = *known {
                lanes[usize::from(lane)].positions.push(position);
                lane_by_position.push(lane);
                continue;
            }
            let params = self.params(position + 1);
            let values = params.key(names.iter().copied());
            let lane = match by_values.get(&values) {
                Some(lane) => *lane,
                None => {
                    let point = Point::new(spec, params)?;
                    let server_group = group_of(&point);
                    let request = point.request;
                    let lane = *by_identity.entry((request.clone(), server_group)).or_insert(lanes.len());
                    if lane == MAX_LANES {
                        let message = "the sweep has more than the limit of 10,000 different requests and servers";
                        return Err(Diagnostic::new(spec.span_of("sweep"), message).hint("split it into several jobs"));
                    } else if lane == lanes.len() {
                        lanes.push(Lane { request: Arc::new(request), server_group, positions: Vec::new() });
                    }
                    if by_values.len() < MAX_LANES {
                        by_values.insert(values, lane);
                    }
                    lane
                }
            };
            lanes[lane].positions.push(position);
            lane_by_position.push(*known.insert(lane as u16));
        }
        if spec.has_warmup() {
            self.point(WARMUP_POINT)?;
        }
        if let [only] = &mut lanes[..] {
            only.positions = Vec::new();
            lane_by_position = Vec::new();
        }
        lanes.shrink_to_fit();
        self.lanes = lanes;
        self.lane_by_position = lane_by_position;
        Ok(())
    }

    fn link_series(&self) -> Option<Links> {
        let cutoff = self.spec.cutoff.as_ref()?;
        let others = self.spec.series_params(&cutoff.axis);
        let mut links = Links::new(self.round_len);
        let mut last_of_series = HashMap::new();
        for point in 1..=self.round_len {
            let params = self.swept_params(point);
            if params.get(&cutoff.axis).is_some()
                && let Some(before) = last_of_series.insert(params.key(others.iter().copied()), point)
            {
                links.join(before, point);
            }
        }
        Some(links)
    }

    /// A point that lacks the axis is a series of its own.
    fn lay_out(&self, search: &Search) -> Result<Grid> {
        let Search { axis, axis_span, best, budget, .. } = search;
        let others = self.spec.series_params(axis);
        let mut all = Vec::<Series>::new();
        let mut by_key = HashMap::new();
        for point in 1..=self.round_len {
            let params = self.swept_params(point);
            let mut step = Step { point, value: 1.0 };
            let mut position = all.len();
            if let Some(text) = params.get(axis) {
                step.value = Value::param(text).number().ok_or_else(|| {
                    Diagnostic::new(*axis_span, format!("`{axis}` has the value `{text}`, which isn't a number"))
                        .hint("the axis is an amount, such as a rate; other parameters may be text")
                })?;
                position = *by_key.entry(params.key(others.iter().copied())).or_insert(position);
            }
            if position == MAX_SERIES {
                return Err(Diagnostic::new(*axis_span, "the search has more than the limit of 1,000 series")
                    .hint("sweep fewer values of the other parameters, or split it into several jobs"));
            } else if position == all.len() {
                all.push(Series { server: self.server_group(point), ..Series::default() });
            }
            let series = &mut all[position];
            series.gpus = series.gpus.max(self.lanes[self.lane_of(point)].request.total_gpus());
            series.steps.push(step);
        }
        Ok(Grid::new(all, self.spec.repeat, best.as_ref().map(|best| best.direction), *budget))
    }
}

fn evaluate(expr: &Expr, params: &Params) -> Result<Value> {
    expr.eval(&|name| params.get(name).map_or(Value::NULL, Value::param)).map_err(|message| {
        Diagnostic::new(expr.span, format!("{message}{}", params.clause())).hint("compare text with `==` or `!=`")
    })
}

fn derive(spec: &Spec, params: &mut Params) -> Result<()> {
    for (name, _, expr) in &spec.derive {
        if params.get(name).is_some() {
            continue;
        }
        match evaluate(expr, params)?.spelled() {
            Some(value) => params.set(name, &value),
            // A case that lacks an input lacks the result.
            None if expr.names().iter().any(|input| params.get(input).is_none()) => {}
            None => {
                return Err(Diagnostic::new(
                    expr.span,
                    format!("`{name}` divides by zero, or has no value{}", params.clause()),
                )
                .hint("leave those points out with `where`"));
            }
        }
    }
    Ok(())
}

/// The sweep's indexes that pass `where`, unless all do.
fn keep(spec: &Spec) -> Result<Option<Vec<u32>>> {
    if spec.filter.is_none() && spec.derive.is_empty() {
        return Ok(None);
    }
    let mut kept = Vec::new();
    for index in 0..spec.sweep.len {
        let mut params = spec.sweep.point(index);
        let derived = derive(spec, &mut params);
        if spec.filter.as_ref().map_or(Ok(true), |filter| evaluate(filter, &params).map(|value| value.holds()))? {
            derived?;
            kept.push(index as u32);
        }
    }
    if kept.is_empty() {
        return Err(Diagnostic::new(spec.span_of("where"), "`where` leaves no point to run")
            .hint("`--dry-run --where true` lists the points before it"));
    }
    kept.shrink_to_fit();
    Ok((kept.len() as u64 != spec.sweep.len).then_some(kept))
}
