// Builds the page and its controls. Users' text enters the DOM only as text nodes and attribute values.

const RESULTS_PER_PAGE = 25;
const FRONT_PER_PAGE = 10;
const LISTED_VALUES = 40;

const collator = new Intl.Collator("en", { numeric: true });
const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function button(label, onClick, attributes = {}) {
  const node = element("button", { type: "button", ...attributes }, label);
  node.addEventListener("click", onClick);
  return node;
}

/** `options` holds [label, value] pairs; a value may be any object. */
function chooser(id, label, options, current, onChange) {
  const select = element("select", { id });
  for (const [text, value] of options) select.append(new Option(text, undefined, false, value === current));
  select.disabled = options.length < 2;
  select.addEventListener("change", () => {
    onChange(options[select.selectedIndex][1]);
    byId(id)?.focus({ preventScroll: true }); // the change may have rebuilt this control
  });
  return element("label", {}, label, select);
}

const plainOptions = (values) => values.map((value) => [value, value]);

function definitionList(pairs, attributes = {}) {
  return element(
    "dl",
    attributes,
    ...pairs.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]),
  );
}

function listSome(values, limit = LISTED_VALUES) {
  return values.slice(0, limit).join(", ") + (values.length > limit ? ` and ${values.length - limit} more` : "");
}

function valuesOf(rows, field) {
  return distinct(rows.map((row) => row[field]).filter(isPresent))
    .map(String)
    .sort(collator.compare);
}

function formatTime(time) {
  const date = new Date(time ?? NaN);
  return Number.isNaN(date.getTime()) ? null : `${date.toISOString().slice(0, 16).replace("T", " ")} UTC`;
}

// Tables. A column is {name, text(item), key(item), class}; it sorts by `key`, or else by `text`.

/** Numbers come before text, and missing values come last in either direction. */
function sortedBy(items, column, direction) {
  const kind = (key) => (!isPresent(key) ? 2 : typeof key === "number" ? 0 : 1);
  const compare = (a, b) => kind(a) - kind(b) || direction * (kind(a) === 0 ? a - b : collator.compare(a, b));
  return items
    .map((item) => ({ item, key: (column.key ?? column.text)(item) }))
    .sort((a, b) => compare(a.key, b.key))
    .map(({ item }) => item);
}

function tableCell(column, item) {
  const [text, key] = [column.text(item), column.key?.(item)];
  const shown = isPresent(text) ? text : MISSING;
  return element("td", { class: column.class ?? "", title: typeof key === "number" ? key : shown }, shown);
}

function pagedTable(columns, items, pageSize, rowClass = () => "") {
  let [sorted, start] = [items, 0];
  const body = element("tbody");
  const position = element("span", { "aria-live": "polite" });
  const previous = button("Previous", () => show(start - pageSize));
  const next = button("Next", () => show(start + pageSize));

  function show(newStart) {
    start = newStart;
    const page = sorted.slice(start, start + pageSize);
    body.replaceChildren(
      ...page.map((item) => element("tr", { class: rowClass(item) }, ...columns.map((c) => tableCell(c, item)))),
    );
    position.textContent = `${start + 1}–${start + page.length} of ${items.length.toLocaleString("en")}`;
    previous.disabled = start === 0;
    next.disabled = start + pageSize >= items.length;
  }

  function sortBy(column, header) {
    const descending = header.getAttribute("aria-sort") === "ascending";
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    sorted = sortedBy(items, column, descending ? -1 : 1);
    show(0);
  }

  const headers = columns.map((column, index) =>
    element(
      "th",
      { scope: "col", class: column.class ?? "" },
      button(column.name, () => sortBy(column, headers[index])),
    ),
  );
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...headers)), body);
  const card = element("div", { class: "card" }, element("div", { class: "scroller" }, table));
  if (items.length > pageSize) card.append(element("div", { class: "pager" }, position, previous, next));
  show(0);
  return card;
}

function parameterColumn(name, text, items) {
  const numeric = items.every((item) => !isPresent(text(item)) || parseNumber(text(item)) !== null);
  return { name, text, key: (item) => parseNumber(text(item)) ?? text(item), class: numeric ? "number" : "" };
}

function numberColumn(name, key) {
  return { name, key, text: (item) => (isPresent(key(item)) ? formatNumber(key(item), 6) : null), class: "number" };
}

// Figures

function showTooltip(pairs, event) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !pairs;
  if (!pairs) return;
  tooltip.replaceChildren(definitionList(pairs));
  const place = (pointer, size, limit) => Math.max(4, pointer + 14 + size < limit ? pointer + 14 : pointer - 14 - size);
  tooltip.style.left = `${place(event.clientX, tooltip.offsetWidth, document.documentElement.clientWidth)}px`;
  tooltip.style.top = `${place(event.clientY, tooltip.offsetHeight, innerHeight)}px`;
}

function describeSetting(report, setting, metrics) {
  const describeMetric = (metric) => {
    const summary = statistic(setting, metric);
    return [metric, formatStatistic(summary) + (summary.count > 1 ? ` (n = ${summary.count})` : "")];
  };
  return [
    ...distinct(metrics).map(describeMetric),
    ...report.dimensions.map((dimension) => [dimension.name, valueAt(setting, dimension)]),
    [
      setting.rows.length > 1 ? "points" : "point",
      listSome(
        setting.rows.map((row) => row.id),
        6,
      ),
    ],
    ...distinct(setting.rows.flatMap((row) => row.warnings ?? []))
      .slice(0, 3)
      .map((warning) => ["warning", warning]),
  ];
}

function saveFigure(svg, title) {
  const url = URL.createObjectURL(new Blob([standaloneSvg(svg)], { type: "image/svg+xml" }));
  element("a", { href: url, download: `${title.replace(/[^\p{L}\p{N}_-]+/gu, "-")}.svg` }).click();
  // The browser reads the blob only after the click has returned.
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

function figureCard(report, figure, metrics) {
  const svg = drawFigure(figure, (point, event) =>
    showTooltip(point && describeSetting(report, point.setting, metrics), event),
  );
  const save = button("Save SVG", () => saveFigure(svg, figure.title), { class: "save" });
  return element("figure", { class: isWide(figure) ? "card wide" : "card", "data-title": figure.title }, svg, save);
}

// Each metric against a parameter

/** A log scale can't show 0 or less, so such values keep a linear one. */
function metricScale(choice, values) {
  const isLog = choice === "log" ? values.every((value) => value > 0) : choice === "auto" && spansDecades(values);
  return isLog ? "log" : "linear";
}

function parameterAxis({ x, xScale }) {
  if (!x.numeric)
    return { label: x.name, scale: "category", positionOf: (rank) => rank, labelOf: (rank) => x.values[rank] };
  const spellings = new Map(x.values.map((value) => [Number(value), value]));
  return {
    label: x.name,
    scale: xScale,
    positionOf: (rank) => Number(x.values[rank]),
    labelOf: (n) => spellings.get(n),
  };
}

/** Null if none of the settings in view has this metric. */
function metricFigure(metric, view, layout) {
  const x = parameterAxis(view);
  const series = layout.series.map(({ label }, index) => ({
    label,
    dotsOnly: !view.x.ordered,
    ...seriesStyle(index, layout.series.length),
  }));
  const toPoints = (setting) => {
    const summary = statistic(setting, metric);
    return summary
      ? [{ setting, x: x.positionOf(setting.ranks.get(view.x)), y: summary.mean, yError: summary.deviation }]
      : [];
  };
  const toLine = ({ seriesIndex, settings }) => ({
    series: series[seriesIndex],
    join: view.x.ordered ? "line" : null,
    points: settings.flatMap(toPoints),
  });
  const panels = layout.panels
    .map(({ title, lines }) => ({ title, lines: lines.map(toLine).filter((line) => line.points.length > 0) }))
    .filter((panel) => panel.lines.length > 0);
  if (panels.length === 0) return null;
  const points = panels.flatMap((panel) => panel.lines.flatMap((line) => line.points));
  const remarks = [...view.held].map(([dimension, rank]) => `${dimension.name} = ${dimension.values[rank]}`);
  if (points.some((point) => point.yError !== null)) remarks.push("mean ± standard deviation");
  return {
    title: metric,
    subtitle: remarks.join(" · "),
    x,
    y: {
      scale: metricScale(
        view.yScale,
        points.map((point) => point.y),
      ),
      fromZero: true,
    },
    legendTitle: layout.seriesDimensions.map((dimension) => dimension.name).join(", "),
    series,
    panels,
  };
}

function plotControls(report, view) {
  const update = (changes) => showPlots(report, { ...view, ...changes });
  const named = (dimensions) => dimensions.map((dimension) => [dimension.name, dimension]);
  const roleChooser = (role, label, otherRole) => {
    const options = [["none", null], ...named(report.dimensions.filter((dimension) => dimension !== view.x))];
    return chooser(`choose-${role}`, label, options, view[role], (dimension) => {
      // Taking the other role's dimension swaps the two.
      const roles = {
        [role]: dimension,
        [otherRole]: dimension && view[otherRole] === dimension ? view[role] : view[otherRole],
      };
      update({ ...roles, held: chooseHeldValues(report, { ...view, ...roles }) });
    });
  };
  const holdChooser = (dimension, index) => {
    const options = [["all", undefined], ...dimension.values.map((value, rank) => [value, rank])];
    return chooser(`choose-held-${index}`, dimension.name, options, view.held.get(dimension), (rank) => {
      const held = new Map(view.held);
      if (rank === undefined) held.delete(dimension);
      else held.set(dimension, rank);
      update({ held });
    });
  };
  const xScales = view.x.numeric && Number(view.x.values[0]) > 0 ? ["linear", "log"] : ["linear"];
  return [
    chooser("choose-x", "X axis", named(report.dimensions), view.x, (x) =>
      update({ ...chooseView(report, x), yScale: view.yScale }),
    ),
    roleChooser("series", "Series", "panels"),
    roleChooser("panels", "Panels", "series"),
    chooser("choose-x-scale", "X scale", plainOptions(xScales), view.xScale, (xScale) => update({ xScale })),
    chooser("choose-y-scale", "Y scale", plainOptions(["auto", "linear", "log"]), view.yScale, (yScale) =>
      update({ yScale }),
    ),
    ...spareDimensions(report, view).map(holdChooser),
  ];
}

function leftOutNote({ rows, succeeded }) {
  const leftOut = rows.filter((row) => row.state !== "succeeded");
  if (leftOut.length === 0) return "";
  const states = [...groupBy(leftOut, (row) => row.state ?? "unknown")].map(
    ([state, group]) => `${group.length} ${state}`,
  );
  const start =
    succeeded.length > 0 ? "Left out of the plots" : "No point has succeeded, so there is nothing to plot. Left out";
  return `${start}: ${leftOut.length} of ${counted(rows.length, "point")} (${states.join(", ")}).`;
}

function showPlots(report, view) {
  const layout = arrange(report, view);
  const figures = report.plottedMetrics.map((metric) => metricFigure(metric, view, layout)).filter(Boolean);
  const plotted = [view.x, view.panels, ...layout.seriesDimensions, ...view.held.keys()];
  const following = report.dimensions.filter((dimension) => !plotted.includes(dimension));
  const notes = [
    leftOutNote(report),
    valuesOf(report.succeeded, "gpu_model").length > 1 && "The points ran on different GPU models.",
    figures.length === 0 && "No point that succeeded has this combination of values.",
    layout.panelCount > layout.panels.length &&
      `Showing the first ${layout.panels.length} of ${layout.panelCount} panels.`,
    following.length > 0 &&
      `Changing along with the plotted parameters: ${following.map(({ name }) => name).join(", ")}.`,
    view.yScale === "log" && figures.some(({ y }) => y.scale !== "log") && "Metrics that reach 0 or less stay linear.",
  ];
  if (report.settings.length > 1) byId("plot-controls").replaceChildren(...plotControls(report, view));
  byId("plot-notes").textContent = notes.filter(Boolean).join(" ");
  byId("plots").replaceChildren(...figures.map((figure) => figureCard(report, figure, [figure.title])));
}

// The Pareto front

function paretoFigure({ front, dominated }, objectives) {
  const toPoint = ({ setting, x, y }) => ({ setting, x: x.mean, y: y.mean, xError: x.deviation, yError: y.deviation });
  const best = { label: "on the front", colour: PALETTE[0], marker: MARKERS[0] };
  const rest = { label: "beaten by another setting", colour: "#b8c1cc", marker: MARKERS[0], dotsOnly: true };
  const lines = [
    { series: rest, join: null, points: dominated.map(toPoint) },
    { series: best, join: "steps", points: front.map(toPoint) },
  ];
  const axis = (name) => ({
    label: objectives[name].metric,
    scale: metricScale(
      "auto",
      [...front, ...dominated].map((point) => point[name].mean),
    ),
  });
  return {
    title: "Pareto front",
    subtitle: [objectives.x, objectives.y].map(({ direction, metric }) => `${direction} ${metric}`).join(", "),
    x: axis("x"),
    y: axis("y"),
    series: [best, rest],
    panels: [{ title: "", lines }],
    panelHeight: 270,
  };
}

function frontTable(report, front, objectives) {
  const columns = [
    ...report.dimensions.map((d) => parameterColumn(d.name, (point) => valueAt(point.setting, d), front)),
    ...["x", "y"].map((axis) => ({
      ...numberColumn(objectives[axis].metric, (point) => point[axis].mean),
      text: (point) => formatStatistic(point[axis]),
    })),
  ];
  return pagedTable(columns, front, FRONT_PER_PAGE);
}

function showPareto(report, objectives) {
  const controls = ["x", "y"].flatMap((axis) => {
    const { metric, direction } = objectives[axis];
    const update = (objective) => showPareto(report, { ...objectives, [axis]: objective });
    const directions = [
      ["lower", "min"],
      ["higher", "max"],
    ];
    return [
      chooser(`pareto-${axis}`, `${axis.toUpperCase()} axis`, plainOptions(report.plottedMetrics), metric, (chosen) =>
        update({ metric: chosen, direction: guessDirection(chosen) }),
      ),
      chooser(`pareto-${axis}-direction`, "Better", directions, direction, (chosen) =>
        update({ metric, direction: chosen }),
      ),
    ];
  });
  byId("pareto-controls").replaceChildren(...controls);
  const { front, dominated } = paretoFront(report.settings, objectives);
  if (front.length === 0) {
    byId("pareto-notes").textContent = "No point has both of these metrics.";
    byId("pareto-view").replaceChildren();
    return;
  }
  const total = counted(front.length + dominated.length, "setting");
  byId("pareto-notes").textContent = `On the front: ${front.length} of ${total}. Repeats are compared by their means.`;
  byId("pareto-view").replaceChildren(
    figureCard(report, paretoFigure({ front, dominated }, objectives), [objectives.x.metric, objectives.y.metric]),
    frontTable(report, front, objectives),
  );
}

// The record of what ran, and where

function showResults({ rows, params, metrics }) {
  const readings = ["power_limit_w", "peak_temperature_c", "mean_clock_mhz"];
  const columns = [
    { name: "id", text: (row) => row.id },
    { name: "state", text: (row) => row.state },
    ...params.map((name) => parameterColumn(name, (row) => ownValue(row.params, name), rows)),
    ...metrics.map((name) => numberColumn(name, (row) => metricOf(row, name))),
    { name: "node", text: (row) => row.node },
    { name: "gpu_model", text: (row) => row.gpu_model },
    { name: "gpu_ids", text: (row) => row.gpu_ids?.join(" ") },
    ...readings.map((name) => numberColumn(name, (row) => row[name])),
    {
      name: "notes",
      text: (row) => [row.reason, ...(row.warnings ?? [])].filter(isPresent).join("; "),
      class: "prose",
    },
  ].filter((column) => rows.some((row) => isPresent(column.text(row))));
  const rowClass = (row) => (row.state === "succeeded" ? "" : "left-out");
  byId("results").append(pagedTable(columns, rows, RESULTS_PER_PAGE, rowClass));
}

function showHardware({ rows }) {
  const facts = [
    ["GPU models", "gpu_model"],
    ["Nodes", "node"],
    ["Drivers", "driver"],
    ["Power limits (W)", "power_limit_w"],
    ["Git commits", "git_commit"],
  ].map(([term, field]) => [term, listSome(valuesOf(rows, field)) || MISSING]);
  const occurrences = rows.flatMap((row) => distinct(row.warnings ?? []).map((text) => ({ text, id: row.id })));
  const warnings = [...groupBy(occurrences, ({ text }) => text).values()].sort((a, b) => b.length - a.length);
  if (warnings.length === 0) facts.push(["Warnings", "none"]);
  byId("hardware").append(definitionList(facts, { class: "card" }));
  if (warnings.length === 0) return;
  const columns = [
    { name: "warning", text: ([first]) => first.text, class: "prose" },
    numberColumn("count", (group) => group.length),
    {
      name: "points",
      text: (group) =>
        listSome(
          group.map(({ id }) => id),
          6,
        ),
    },
  ];
  byId("hardware").append(pagedTable(columns, warnings, RESULTS_PER_PAGE));
}

function showJobs({ jobs }) {
  for (const job of jobs) {
    const submitted = formatTime(job.submitted_at);
    const heading = [job.name, `job ${job.id}`, job.state, submitted && `submitted ${submitted}`]
      .filter(isPresent)
      .join(" · ");
    const file = element("pre", {}, job.job_file ?? "No job file was recorded.");
    byId("jobs").append(element("div", { class: "card" }, element("h3", {}, heading), file));
  }
}

function showHeader({ jobs, rows, constants }) {
  const title = listSome(distinct(jobs.map((job) => job.name ?? `Job ${job.id}`)), 4) || "No jobs";
  const nodes = valuesOf(rows, "node");
  const warned = rows.filter((row) => row.warnings?.length > 0).length;
  const facts = [
    jobs.length > 0 &&
      `${jobs.length > 1 ? "Jobs" : "Job"} ${listSome(
        jobs.map((job) => job.id),
        8,
      )}`,
    counted(rows.length, "point") + (warned > 0 ? `, ${warned} with warnings` : ""),
    listSome(valuesOf(rows, "gpu_model"), 3),
    nodes.length > 0 && counted(nodes.length, "node"),
    ...constants.slice(0, 4).map(({ name, values }) => `${name} = ${shorten(values[0], 320)}`),
  ];
  document.title = `${title} · Berth report`;
  byId("title").textContent = title;
  byId("summary").textContent = facts.filter(Boolean).join(" · ");
}

function hideSection(id) {
  byId(id).hidden = true;
  document.querySelector(`nav a[href="#${id}"]`).hidden = true;
}

function main() {
  const data = JSON.parse(byId("report-data").textContent);
  const report = analyse(data);
  showHeader(report);
  if (report.plottedMetrics.length > 0) showPlots(report, chooseView(report));
  else byId("plot-notes").textContent = leftOutNote(report) || "There are no measurements to plot.";
  if (report.plottedMetrics.length > 1 && report.settings.length > 1) showPareto(report, chooseObjectives(report));
  else hideSection("pareto");
  if (report.rows.length > 0) showResults(report);
  else hideSection("results");
  showHardware(report);
  showJobs(report);
  byId("footer").textContent = [`Made by Berth ${data.version ?? ""}`, formatTime(data.generated_at)]
    .filter(Boolean)
    .join(" · ");
  addEventListener("scroll", () => showTooltip(null));
  document.body.dataset.ready = "true";
}

main();
