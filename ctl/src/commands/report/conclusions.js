// What the report leads with: a search's answer and its path, latency against throughput, and power over time.

const THROUGHPUTS = [/^output_tokens_per_s$/, IS_RATE];
const LATENCIES = [/^p99_ttft_ms$/, /latency|ttft|tpot|_ms$/i];

// A search's answer

function describeRow(report, row) {
  return [...report.params.map((name) => [name, ownValue(row.params, name) ?? MISSING]), ["point", row.id]];
}

/** Each run in the order in which they started, by `valueOf`, with its verdict. */
function pathFigure(report, search, title, valueOf) {
  const answers = new Set(search.answer);
  const series = [
    { label: "outside", colour: PALETTE[3], marker: MARKERS[4], dotsOnly: true },
    { label: "within", colour: PALETTE[0], marker: MARKERS[0], dotsOnly: true },
    { label: "the answer", colour: PALETTE[2], marker: ANSWER_MARKER, dotsOnly: true },
  ];
  const verdictOf = (row) => (answers.has(row.id) ? 2 : row.state === "succeeded" && metricOf(row, "within") ? 1 : 0);
  const rows = report.rows.filter((row) => String(row.job) === search.job && row.started_at);
  const points = rows
    .sort((a, b) => a.started_at.localeCompare(b.started_at))
    .map((row, index) => ({ row, x: index + 1, y: valueOf(row) }))
    .filter((point) => Number.isFinite(point.y))
    .map((point) => ({ ...point, description: [[title, formatNumber(point.y)], ...describeRow(report, point.row)] }));
  if (points.length === 0) return null;
  const others = report.params.filter((name) => name !== search.axis);
  const seriesOf = (point) => JSON.stringify(others.map((name) => ownValue(point.row.params, name)));
  const thread = { colour: "#c6ced8", marker: "" };
  const lines = [
    ...[...groupBy(points, seriesOf).values()].map((path) => ({ series: thread, join: "line", points: path })),
    ...series.map((kind, verdict) => ({
      series: kind,
      join: null,
      points: points.filter((point) => verdictOf(point.row) === verdict),
    })),
  ];
  const values = points.map((point) => point.y);
  return {
    title,
    subtitle: "the search's path; a line joins the runs of one series",
    x: { label: "run", scale: "linear", labelOf: String },
    y: { scale: metricScale("auto", values), fromZero: true },
    series,
    panels: [{ title: "", lines: lines.filter((line) => line.points.length > 0) }],
  };
}

function showAnswers(report) {
  for (const search of report.searches) {
    const unfinished = [["search", `Job ${search.job} is still searching.`]];
    const statement = definitionList(search.statement.length > 0 ? search.statement : unfinished, { class: "card" });
    for (const term of statement.querySelectorAll("dt")) term.nextSibling.className = term.textContent;
    const figures = [
      pathFigure(report, search, search.axis, (row) => parseNumber(ownValue(row.params, search.axis))),
      search.best && pathFigure(report, search, search.best, (row) => ownValue(search.scores, row.id)),
    ];
    const cards = figures.filter(Boolean).map((figure) => figureCard(report, figure, []));
    byId("answer").append(statement, element("div", { class: "cards" }, ...cards));
  }
}

// Latency against throughput

/** Null unless the results have both, and a parameter along which they change. */
function chooseTradeoff(report) {
  const find = (patterns, metrics) => patterns.map((it) => metrics.find((metric) => it.test(metric))).find(Boolean);
  const x = find(THROUGHPUTS, report.plottedMetrics);
  const rest = report.plottedMetrics.filter((metric) => metric !== x);
  const bounded = rest.filter((metric) => report.searches.some((search) => search.names.includes(metric)));
  const y = find(LATENCIES, bounded) ?? find(LATENCIES, rest);
  const along = report.settings.length > 1 ? chooseX(report) : null;
  return x && y && along?.ordered ? { x, y, along } : null;
}

function latencyFigure(report, { x, y, along }) {
  const dimensions = lineDimensions(report, along);
  const toPoints = (setting) => {
    const [across, up] = [statistic(setting, x), statistic(setting, y)];
    if (!across || !up) return [];
    return [{ setting, x: across.mean, y: up.mean, xError: across.deviation, yError: up.deviation }];
  };
  const groups = splitBy(report.settings, dimensions);
  const lines = groups
    .map((settings, index) => ({
      series: {
        label: dimensions.map((dimension) => labelAt(settings[0], dimension)).join(", "),
        ...seriesStyle(index, groups.length),
      },
      join: "line",
      points: settings.sort((a, b) => a.ranks.get(along) - b.ranks.get(along)).flatMap(toPoints),
    }))
    .filter((line) => line.points.length > 0);
  if (lines.length === 0) return null;
  const latencies = lines.flatMap((line) => line.points.map((point) => point.y));
  const [least, most] = extent(latencies);
  return {
    title: y,
    subtitle: `along ${along.name}`,
    x: { label: x, scale: "linear", fromZero: true },
    // Past its knee, latency soars, and would flatten all the rest.
    y: { scale: least > 0 && most / least > 30 ? "log" : "linear", fromZero: true },
    legendTitle: dimensions.map((dimension) => dimension.title).join(", "),
    series: lines.map((line) => line.series),
    panels: [{ title: "", lines }],
    panelHeight: 270,
  };
}

function showLatency(report, tradeoff) {
  const control = (axis, label) =>
    chooser(`latency-${axis}`, label, plainOptions(report.plottedMetrics), tradeoff[axis], (metric) =>
      showLatency(report, { ...tradeoff, [axis]: metric }),
    );
  byId("latency-controls").replaceChildren(control("x", "Throughput"), control("y", "Latency"));
  const companion = tradeoff.y.replace("ttft", "tpot");
  const latencies = distinct([tradeoff.y, companion]).filter((metric) => report.plottedMetrics.includes(metric));
  const figures = latencies.map((y) => latencyFigure(report, { ...tradeoff, y })).filter(Boolean);
  byId("latency-notes").textContent = figures.length > 0 ? "" : "No point has both of these metrics.";
  byId("latency-view").replaceChildren(
    ...figures.map((figure) => figureCard(report, figure, [tradeoff.x, figure.title])),
  );
}

// Power over time

function showPower(report, power, curve) {
  const rows = new Map(report.rows.map((row) => [row.id, row]));
  const varying = report.dimensions.filter((dimension) => report.params.includes(dimension.name));
  const label = ({ id }) =>
    [id, ...varying.map(({ name }) => `${name}=${ownValue(rows.get(id).params, name) ?? MISSING}`)].join(" ");
  const options = power.curves.map((other) => [label(other), other]);
  const control = chooser("power-point", "Point", options, curve, (chosen) => showPower(report, power, chosen));
  byId("power-controls").replaceChildren(control);
  byId("power-notes").textContent =
    power.count > power.curves.length
      ? `The report has ${power.curves.length} of ${counted(power.count, "point")}. ctl metrics ID --json prints any.`
      : "";
  const points = curve.samples.map(([x, y]) => ({
    x,
    y,
    description: [
      ["seconds", formatNumber(x)],
      ["watts", formatNumber(y)],
    ],
  }));
  const series = { label: "", ...seriesStyle(0, 1) };
  const figure = {
    title: `Power of ${curve.id}`,
    subtitle: curve.window ? "the shaded window is what was measured" : "the whole run was measured",
    x: { label: "seconds since the run began", scale: "linear", includes: [0, curve.length] },
    y: { label: "watts, all its GPUs", scale: "linear", fromZero: true },
    band: curve.window,
    series: [series],
    panels: [{ title: "", lines: [{ series, join: "line", points }] }],
  };
  byId("power-view").replaceChildren(figureCard(report, figure, []));
}
