// Turns result rows into what is plotted. Nothing here touches the DOM.
//
// A dimension is a parameter, or the job. A setting is one value for each dimension, and its rows are repeats.
// Whatever is keyed by users' text is a Map, since `__proto__` is a valid name.

const MISSING = "–";
const READABLE_SERIES = 8;
const READABLE_PANELS = 12;
// Each gets a plot and a column, and points may each have metrics of their own.
const MAX_METRICS = 600;

const ownValue = (object, key) => (object && Object.hasOwn(object, key) ? object[key] : null);
const distinct = (values) => [...new Set(values)];
const isPresent = (value) => value !== null && value !== undefined && value !== "";

function metricOf(row, metric) {
  const value = ownValue(row.metrics, metric);
  return Number.isFinite(value) ? value : null;
}

// Number() alone would also accept "", "0x10" and "Infinity".
function parseNumber(text) {
  const isDecimal = /^[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?$/i.test(text);
  return isDecimal && Number.isFinite(Number(text)) ? Number(text) : null;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// Math.min(...values) overflows the stack on a large sweep.
function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

/** The mean and the sample standard deviation (null for one value), or null for no values. */
function summarise(values) {
  const count = values.length;
  if (count === 0) return null;
  // Summing offsets from the first value keeps the deviation of equal values at exactly 0.
  const mean = values[0] + values.reduce((sum, value) => sum + (value - values[0]) / count, 0);
  const squares = values.reduce((sum, value) => sum + (value - mean) ** 2, 0);
  return { mean, count, deviation: count > 1 ? Math.sqrt(squares / (count - 1)) : null };
}

function statistic(setting, metric) {
  return summarise(setting.rows.map((row) => metricOf(row, metric)).filter(isPresent));
}

/** `ordered` also covers an axis such as 1, 2, 4, inf, which has an order but no scale. */
function makeDimension(name, valueOf, rows) {
  const seen = distinct(rows.map(valueOf));
  const numbers = seen.filter((value) => parseNumber(value) !== null).sort((a, b) => a - b);
  const isText = numbers.length <= seen.length / 2;
  const values = isText ? inNaturalOrder(seen) : [...numbers, ...seen.filter((value) => parseNumber(value) === null)];
  const { labels, pattern } = isText ? cutCommonParts(values) : { labels: values, pattern: null };
  const ordered = !isText || (pattern !== null && labels.every((label) => parseNumber(label) !== null));
  const ranks = new Map(values.map((value, rank) => [value, rank]));
  const numeric = ordered && numbers.length === seen.length;
  const title = pattern ? `${name} (${pattern})` : name;
  return { name, title, values, labels, ordered, numeric, valueOf, rankOf: (row) => ranks.get(valueOf(row)) };
}

function jobDimension(jobs, rows) {
  const labels = new Map(jobs.map((job) => [job.id, `${job.name ?? "job"} #${job.id}`]));
  const job = makeDimension("job", (row) => labels.get(String(row.id).split(".")[0]) ?? MISSING, rows);
  // The numbers of jobs are names, and no axis.
  return { ...job, title: job.name, labels: job.values, ordered: false };
}

function analyse(data) {
  const [jobs, rows, params] = [data.jobs ?? [], data.rows ?? [], data.params ?? []];
  const succeeded = rows.filter((row) => row.state === "succeeded");
  const job = jobDimension(jobs, succeeded);
  const parameters = params.map((name) =>
    makeDimension(name, (row) => ownValue(row.params, name) ?? MISSING, succeeded),
  );
  const varying = [job, ...parameters].filter((dimension) => dimension.values.length > 1);
  const settings = [
    ...groupBy(succeeded, (row) => varying.map((dimension) => dimension.rankOf(row)).join()).values(),
  ].map((repeats) => ({ rows: repeats, ranks: new Map([job, ...varying].map((d) => [d, d.rankOf(repeats[0])])) }));
  const measuredIn = (someRows) => {
    const names = new Set();
    for (const row of someRows) for (const name of Object.keys(row.metrics ?? {})) names.add(name);
    return (data.metrics ?? []).filter((name) => names.has(name));
  };
  const measured = measuredIn(rows);
  const searches = data.searches ?? [];
  // What a search goes by comes first, and what never changes comes last.
  const searched = new Set(searches.flatMap((search) => search.names));
  const varies = (metric) => distinct(succeeded.map((row) => metricOf(row, metric)).filter(isPresent)).length > 1;
  const plotted = groupBy(measuredIn(succeeded).slice(0, MAX_METRICS), (m) => (!varies(m) ? 2 : searched.has(m) ? 0 : 1));
  return {
    jobs,
    rows,
    params,
    succeeded,
    settings,
    dimensions: varying.length > 0 ? varying : [job],
    constants: parameters.filter((dimension) => dimension.values.length === 1),
    metricCount: measured.length,
    metrics: measured.slice(0, MAX_METRICS),
    plottedMetrics: [0, 1, 2].flatMap((rank) => plotted.get(rank) ?? []),
    searches,
  };
}

const valueAt = (setting, dimension) => dimension.values[setting.ranks.get(dimension)];
const labelAt = (setting, dimension) => dimension.labels[setting.ranks.get(dimension)];
const keyAt = (setting, dimensions) => dimensions.map((dimension) => setting.ranks.get(dimension)).join();
const countCombinations = (settings, dimensions) => new Set(settings.map((setting) => keyAt(setting, dimensions))).size;

function isDeterminedBy(settings, dimension, others) {
  return countCombinations(settings, others) === countCombinations(settings, [...others, dimension]);
}

/** Groups of the settings that agree on `dimensions`, in the order of those dimensions' values. */
function splitBy(settings, dimensions) {
  const compare = ([a], [b]) => dimensions.reduce((order, d) => order || a.ranks.get(d) - b.ranks.get(d), 0);
  return [...groupBy(settings, (setting) => keyAt(setting, dimensions)).values()].sort(compare);
}

/** The dimensions that tell lines apart. One that merely follows x, as a derived one does, would cut them into dots. */
function lineDimensions({ dimensions, settings }, x) {
  let kept = dimensions.filter((dimension) => dimension !== x);
  for (const dimension of [...kept].reverse()) {
    const rest = kept.filter((other) => other !== dimension);
    const leavesOnlyDots = countCombinations(settings, kept) === settings.length;
    if (isDeterminedBy(settings, dimension, leavesOnlyDots ? [x, ...rest] : rest)) kept = rest;
  }
  return kept;
}

/** The numeric dimension with the most values, passing over derived ones. A tie goes to the one that changes fastest. */
function chooseX({ dimensions, settings, searches }) {
  const axis = dimensions.find((dimension) => dimension.name === searches[0]?.axis);
  if (axis) return axis;
  const ordered = dimensions.filter((dimension) => dimension.ordered);
  const swept = ordered.filter((dimension, index) => !isDeterminedBy(settings, dimension, ordered.slice(0, index)));
  const candidates = swept.length > 0 ? swept : dimensions;
  return candidates.reduce((best, dimension) => (dimension.values.length >= best.values.length ? dimension : best));
}

/** Whether the values are spread much more evenly on a log scale, as 1, 2, 4 … 256 are. */
function suitsLogScale(dimension) {
  const numbers = dimension.values.map(Number);
  if (!dimension.numeric || numbers.length < 3 || numbers[0] <= 0) return false;
  const widestGap = (sorted) =>
    extent(sorted.slice(1).map((value, i) => value - sorted[i]))[1] / (sorted.at(-1) - sorted[0]);
  return 1.5 * widestGap(numbers.map(Math.log)) < widestGap(numbers);
}

function spansDecades(values) {
  const [low, high] = extent(values);
  return low > 0 && high / low > 300;
}

/** The dimensions with no role of their own. Each is held at one value, or else splits the series further. */
function spareDimensions(report, view) {
  return lineDimensions(report, view.x).filter((dimension) => dimension !== view.series && dimension !== view.panels);
}

function chooseHeldValues(report, view) {
  const held = new Map();
  const splitting = view.series ? [view.series] : [];
  for (const dimension of spareDimensions(report, view)) {
    if (countCombinations(report.settings, [...splitting, dimension]) <= READABLE_SERIES) splitting.push(dimension);
    // Every held value comes from one setting, so that their combination exists.
    else held.set(dimension, report.settings[0].ranks.get(dimension));
  }
  return held;
}

function chooseView(report, x = chooseX(report)) {
  const others = lineDimensions(report, x).sort((a, b) => b.values.length - a.values.length);
  const series = others.find((dimension) => dimension.values.length <= READABLE_SERIES) ?? others.at(-1) ?? null;
  // A few cases, such as pairs of input and output length, would leave panels nearly empty.
  const combinations = countCombinations(report.settings, others);
  const areCases = combinations <= READABLE_SERIES && combinations < others.reduce((n, d) => n * d.values.length, 1);
  const panels = areCases ? null : (others.findLast((d) => d !== series && d.values.length <= READABLE_PANELS) ?? null);
  const view = { x, series, panels, xScale: suitsLogScale(x) ? "log" : "linear", yScale: "auto" };
  return { ...view, held: chooseHeldValues(report, view) };
}

/** Sorts the settings into panels and series. Settings that differ are never averaged together. */
function arrange(report, view) {
  const held = [...view.held];
  const shown = report.settings.filter((setting) =>
    held.every(([dimension, rank]) => setting.ranks.get(dimension) === rank),
  );
  const spare = spareDimensions(report, view).filter((dimension) => !view.held.has(dimension));
  const seriesDimensions = [view.series, ...spare].filter(Boolean);
  const series = splitBy(shown, seriesDimensions).map(([first]) => ({
    key: keyAt(first, seriesDimensions),
    label: seriesDimensions.map((dimension) => labelAt(first, dimension)).join(", "),
  }));
  const seriesIndexes = new Map(series.map(({ key }, index) => [key, index]));
  const panels = splitBy(shown, view.panels ? [view.panels] : []).map((settings) => ({
    title: view.panels ? `${view.panels.name} = ${labelAt(settings[0], view.panels)}` : "",
    lines: splitBy(settings, seriesDimensions).map((line) => ({
      seriesIndex: seriesIndexes.get(keyAt(line[0], seriesDimensions)),
      settings: line.sort((a, b) => a.ranks.get(view.x) - b.ranks.get(view.x)),
    })),
  }));
  return { seriesDimensions, series, panels: panels.slice(0, READABLE_PANELS), panelCount: panels.length };
}

const IS_RATE =
  /per_?s(ec(ond)?)?($|_)|per_(j|w)(oule|att)?($|_)|(through|good)put|bandwidth|flops|(^|_)[tqrf]ps($|_)/i;
const IS_SCORE = /accuracy|score|speed|reward|served|success|completed|efficiency/i;

/** A guess from the name; the reader can turn it round. */
const guessDirection = (metric) => (IS_RATE.test(metric) || IS_SCORE.test(metric) ? "max" : "min");

/** A benefit against a cost, among the metrics that vary if there are two. */
function chooseObjectives({ plottedMetrics, succeeded }) {
  const varies = (metric) => distinct(succeeded.map((row) => metricOf(row, metric)).filter(isPresent)).length > 1;
  const varying = plottedMetrics.filter(varies);
  const metrics = varying.length >= 2 ? varying : plottedMetrics;
  const y =
    metrics.find((metric) => IS_RATE.test(metric)) ?? metrics.find((metric) => IS_SCORE.test(metric)) ?? metrics[0];
  const rest = metrics.filter((metric) => metric !== y);
  const x = rest.find((metric) => guessDirection(metric) === "min") ?? rest[0];
  return { x: { metric: x, direction: guessDirection(x) }, y: { metric: y, direction: guessDirection(y) } };
}

/** Splits the settings, by their means, into those that no other beats on both objectives and the rest. */
function paretoFront(settings, objectives) {
  const cost = (point, axis) => (objectives[axis].direction === "min" ? point[axis].mean : -point[axis].mean);
  const points = settings
    .map((setting) => ({
      setting,
      x: statistic(setting, objectives.x.metric),
      y: statistic(setting, objectives.y.metric),
    }))
    .filter((point) => point.x && point.y)
    .sort((a, b) => cost(a, "x") - cost(b, "x") || cost(a, "y") - cost(b, "y"));
  const [front, dominated] = [[], []];
  for (const point of points) {
    const best = front.at(-1);
    const ties = best && point.x.mean === best.x.mean && point.y.mean === best.y.mean;
    (!best || ties || cost(point, "y") < cost(best, "y") ? front : dominated).push(point);
  }
  return { front, dominated };
}

/** Rounds to `digits` significant digits, but never into the whole part. */
function formatNumber(value, digits = 5) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-4)) return Number(value.toPrecision(digits)).toExponential();
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

function formatStatistic({ mean, deviation }) {
  return deviation === null ? formatNumber(mean) : `${formatNumber(mean)} ± ${formatNumber(deviation, 3)}`;
}
