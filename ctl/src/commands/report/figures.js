// The plots and the Pareto front, with their controls.

const FRONT_PER_PAGE = 10;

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

/** A point that isn't a setting brings its own `description`. */
function figureCard(report, figure, metrics) {
  const describe = (point) => point.description ?? describeSetting(report, point.setting, metrics);
  const svg = drawFigure(figure, (point, event) => showTooltip(point && describe(point), event));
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
    return { label: x.title, scale: "category", positionOf: (rank) => rank, labelOf: (rank) => x.labels[rank] };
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
    legendTitle: layout.seriesDimensions.map((dimension) => dimension.title).join(", "),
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
    report.metricCount > MAX_METRICS && `Showing the first ${MAX_METRICS} of ${report.metricCount} metrics.`,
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
