// Draws a figure as SVG. Styles are attributes and the legend is inside, so that a saved figure stands alone.
//
// figure: {title, subtitle, x, y, legendTitle, series: [{label, colour, marker}], panels: [{title, lines}], band}
// axis:   {label, scale: "linear" | "log" | "category", fromZero, includes, labelOf(position)}; only a parameter has labelOf
// line:   {series, join: "line" | "steps" | null, points: [{x, y, xError, yError}]}

const FONT = '-apple-system, "Segoe UI", Roboto, Helvetica, Arial, sans-serif';
const [INK, MUTED, AXIS, GRID] = ["#1b2430", "#5b6675", "#aab3bf", "#e9edf1"];
// Okabe and Ito's colour-blind-safe palette, with grey for its yellow, which is faint on white.
const PALETTE = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#222222", "#8c8c8c"];
const VIRIDIS = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [220, 215, 40],
];
// Paths relative to a marker's centre. Shapes keep series apart in greyscale too.
const MARKERS = [
  "m-3.8 0a3.8 3.8 0 1 0 7.6 0a3.8 3.8 0 1 0-7.6 0z",
  "m-3.4-3.4h6.8v6.8h-6.8z",
  "m0-5l4.6 8h-9.2z",
  "m0-4.8l4.8 4.8l-4.8 4.8l-4.8-4.8z",
  "m0 5l-4.6-8h9.2z",
];
const ANSWER_MARKER = "m0-8l8 8l-8 8l-8-8z";
const SMALL_MARKER = "m-1.3-1.3h2.6v2.6h-2.6z";
const FIGURE_WIDTH = 600;
const FIGURE_MARGIN = 18;
const PANEL_GAP = 18;
const LEGEND_ENTRIES = 24;
const HOVER_RADIUS = 24;

function seriesStyle(index, count) {
  const marker = MARKERS[index % MARKERS.length];
  if (count <= PALETTE.length) return { colour: PALETTE[index], marker };
  const position = (index / (count - 1)) * (VIRIDIS.length - 1);
  const [from, to] = [VIRIDIS[Math.floor(position)], VIRIDIS[Math.ceil(position)]];
  return {
    colour: `rgb(${from.map((channel, i) => Math.round(channel + (to[i] - channel) * (position % 1)))})`,
    marker,
  };
}

function addShape(parent, tag, attributes = {}) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  parent?.append(shape);
  return shape;
}

function addText(parent, text, x, y, attributes = {}) {
  // XML forbids control characters, so one would make a saved figure unreadable.
  addShape(parent, "text", { x, y, ...attributes }).textContent = text.replace(/[\p{Cc}\ufffe\uffff]/gu, " ");
}

const textRuler = document.createElement("canvas").getContext("2d");

function textWidth(text, font = "12px") {
  textRuler.font = `${font} ${FONT}`;
  return textRuler.measureText(text).width;
}

// Cuts the middle: model names and paths tend to differ at their ends.
function shorten(text, width, font) {
  if (textWidth(text, font) <= width) return text;
  const letters = [...text];
  const estimate = Math.ceil((letters.length / 2) * (width / textWidth(text, font)));
  for (let kept = estimate; kept > 0; kept--) {
    const short = [...letters.slice(0, kept), "…", ...letters.slice(-kept)].join("");
    if (textWidth(short, font) <= width) return short;
  }
  return "…";
}

function tickLabel(value, largest) {
  const units = [
    [1e15, null],
    [1e12, "T"],
    [1e9, "G"],
    [1e6, "M"],
    [1e3, "k"],
  ];
  const [unit, suffix] = (largest >= 1e4 && units.find(([size]) => largest >= size)) || [];
  return suffix && value !== 0 ? formatNumber(value / unit, 12) + suffix : formatNumber(value, 12);
}

/** Round ticks that enclose the range. */
function linearTicks(low, high) {
  const rough = high / 5 - low / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= rough * 0.85);
  const first = Math.floor(low / step);
  const values = Array.from({ length: Math.ceil(high / step) - first + 1 }, (_, i) => (first + i) * step);
  return values.map((value) => ({ value, label: tickLabel(value, Math.max(-low, high)) }));
}

function logTicks(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const factors = high / low > 300 ? [1] : [1, 2, 5];
  const values = Array.from({ length: last - first + 1 }, (_, i) =>
    factors.map((f) => Number(`${f}e${first + i}`)),
  ).flat();
  return values
    .filter((value, i) => value > 0 && (values[i + 1] ?? Infinity) > low && (values[i - 1] ?? 0) < high)
    .map((value) => ({ value, label: tickLabel(value, value) }));
}

/** Widens a range too narrow to divide into ticks, and keeps it within what floating point can hold. */
function drawableRange(low, high) {
  const size = Math.max(Math.abs(low), Math.abs(high));
  if (size < 1e-290) return [Math.min(low, 0.1), 1];
  const margin = high - low <= size * 1e-12 ? size / 2 : 0;
  return [Math.max(low - margin, -Number.MAX_VALUE), Math.min(high + margin, Number.MAX_VALUE)];
}

/** Fits an axis to the points' `coordinate`. `fraction` maps a value to 0…1 along it. */
function fitScale(axis, points, coordinate) {
  const positions = distinct(points.map((point) => point[coordinate])).sort((a, b) => a - b);
  const ownTicks = () => positions.map((value) => ({ value, label: axis.labelOf(value) }));
  if (axis.scale === "category") {
    const slots = new Map(positions.map((position, slot) => [position, slot]));
    return { ticks: ownTicks(), fraction: (position) => (slots.get(position) + 0.5) / slots.size };
  }
  const isLog = axis.scale === "log";
  const errorOf = (point) => (Number.isFinite(point[`${coordinate}Error`]) ? point[`${coordinate}Error`] : 0);
  const ends = points.flatMap((point) => [point[coordinate] - errorOf(point), point[coordinate] + errorOf(point)]);
  let [low, high] = extent(isLog ? [...positions, ...ends.filter((end) => end > 0)] : ends);
  if (axis.fromZero && !isLog) [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  [low, high] = drawableRange(low, high);
  let ticks = isLog ? logTicks(low, high) : linearTicks(low, high);
  ticks = axis.labelOf && positions.length <= 12 ? ownTicks() : ticks.filter((tick) => Number.isFinite(tick.value));
  // A parameter's axis ends at its values; a metric's ends at round numbers.
  if (axis.labelOf) ticks = ticks.filter((tick) => tick.value >= low && tick.value <= high);
  else [low, high] = extent([low, high, ...ticks.map((tick) => tick.value)]);
  const transform = isLog ? Math.log : (value) => value / 2; // halved, so that no difference overflows
  const share = (value) => (transform(value) - transform(low)) / (transform(high) - transform(low));
  return { ticks, fraction: (value) => share(Math.min(high, Math.max(low, value))) };
}

/** Returns the y at which the legend ends. */
function drawLegend(svg, figure, top, width) {
  if (!figure.series.some((series) => series.label)) return top;
  const legend = addShape(svg, "g", { class: "legend" });
  let [x, y] = [FIGURE_MARGIN, top + 14];
  const addEntry = (label, series) => {
    const text = shorten(label, 260);
    const indent = series ? 24 : 0;
    if (x + indent + textWidth(text) > width - FIGURE_MARGIN) [x, y] = [FIGURE_MARGIN, y + 18];
    if (series) {
      addShape(legend, "path", {
        d: `M${x} ${y - 4}h18`,
        stroke: series.colour,
        "stroke-width": series.dotsOnly ? 0 : 2,
      });
      addShape(legend, "path", { d: `M${x + 9} ${y - 4}${series.marker}`, fill: series.colour });
    }
    addText(legend, text, x + indent, y, series ? { class: "entry", fill: INK } : {});
    x += indent + textWidth(text) + 16;
  };
  if (figure.legendTitle) addEntry(figure.legendTitle);
  for (const series of figure.series.slice(0, LEGEND_ENTRIES)) addEntry(series.label, series);
  if (figure.series.length > LEGEND_ENTRIES) addEntry(`and ${figure.series.length - LEGEND_ENTRIES} more`);
  return y + 8;
}

const axisTitle = (axis) => [axis.label, axis.scale === "log" && "(log scale)"].filter(Boolean).join(" ");

function drawXAxis(panel, axis, ticks, toX, box) {
  const group = addShape(panel, "g", { class: "x-axis", "text-anchor": "middle" });
  addShape(group, "path", { d: `M${box.left} ${box.bottom}h${box.width}`, stroke: AXIS });
  const room = axis.scale === "category" ? Math.max(box.width / ticks.length - 10, 56) : box.width;
  const stride = Math.ceil(ticks.length / 40); // measuring thousands of labels is slow
  let usedUpTo = -Infinity;
  for (const tick of ticks.filter((_, index) => index % stride === 0)) {
    const x = toX(tick.value);
    const label = shorten(tick.label, room);
    if (x - textWidth(label) / 2 < usedUpTo) continue;
    usedUpTo = x + textWidth(label) / 2 + 8;
    addShape(group, "path", { d: `M${x} ${box.bottom}v4`, stroke: AXIS });
    addText(group, label, x, box.bottom + 17, { class: "tick" });
  }
  addText(group, shorten(axisTitle(axis), box.width), box.left + box.width / 2, box.bottom + 35, {
    class: "title",
    fill: INK,
  });
}

function drawYAxis(panel, ticks, toY, box) {
  const group = addShape(panel, "g", { class: "y-axis", "text-anchor": "end" });
  const stride = Math.ceil(ticks.length / 10);
  for (const tick of ticks.filter((_, index) => index % stride === 0)) {
    addShape(group, "path", { d: `M${box.left} ${toY(tick.value)}h${box.width}`, stroke: GRID });
    if (box.startsRow) addText(group, tick.label, box.left - 7, toY(tick.value) + 4, { class: "tick" });
  }
}

/** One path for each of line, error bars and markers: an element per point is too slow for a large sweep. */
function drawLine(panel, { series, join, points }, toX, toY) {
  const group = addShape(panel, "g", {
    class: "series",
    fill: "none",
    stroke: series.colour,
    "stroke-linejoin": "round",
  });
  const marks = points.map((point) => ({ point, x: toX(point.x), y: toY(point.y) }));
  if (join) {
    const segment = ({ x, y }, index) => (index === 0 ? `M${x} ${y}` : join === "steps" ? `H${x}V${y}` : `L${x} ${y}`);
    addShape(group, "path", { class: "line", d: marks.map(segment).join(""), "stroke-width": 1.8 });
  }
  let bars = "";
  for (const { point, x, y } of marks) {
    if (point.yError) bars += `M${x - 3} ${toY(point.y - point.yError)}h6h-3V${toY(point.y + point.yError)}h-3h6`;
    if (point.xError) bars += `M${toX(point.x - point.xError)} ${y - 3}v6v-3H${toX(point.x + point.xError)}v-3v6`;
  }
  if (bars) addShape(group, "path", { class: "error-bars", d: bars, "stroke-width": 1.2 });
  const crowded = marks.length > (join === "line" ? 40 : 500);
  const markers = marks.map(({ x, y }) => `M${x} ${y}${crowded ? SMALL_MARKER : series.marker}`).join("");
  const outline = { stroke: crowded ? "none" : "#fff", "stroke-width": 0.7 };
  addShape(group, "path", { class: "markers", d: markers, fill: series.colour, ...outline });
  return marks;
}

function drawPanel(svg, figure, { title, lines }, yScale, box) {
  const panel = addShape(svg, "g", { class: "panel" });
  const round = (pixels) => Math.round(pixels * 10) / 10;
  const xScale = fitScale(
    figure.x,
    [...lines.flatMap((line) => line.points), ...(figure.x.includes ?? []).map((x) => ({ x }))],
    "x",
  );
  const toX = (value) => round(box.left + 12 + xScale.fraction(value) * (box.width - 24));
  const toY = (value) => round(box.bottom - yScale.fraction(value) * box.height);
  if (title) {
    const style = { class: "panel-title", fill: INK, "font-weight": 600, "text-anchor": "middle" };
    addText(panel, shorten(title, box.width, "600 12px"), box.left + box.width / 2, box.bottom - box.height - 8, style);
  }
  if (figure.band) {
    const [from, to] = figure.band.map(toX);
    const place = { x: from, y: box.bottom - box.height, width: to - from, height: box.height };
    addShape(panel, "rect", { class: "band", ...place, fill: PALETTE[0], opacity: 0.1 });
  }
  drawYAxis(panel, yScale.ticks, toY, box);
  drawXAxis(panel, figure.x, xScale.ticks, toX, box);
  // Series stand side by side within a category, so that equal values don't hide each other.
  const spacing = Math.min(12, (0.6 * box.width) / xScale.ticks.length / lines.length);
  return lines.flatMap((line, index) => {
    const shift = figure.x.scale === "category" ? (index - (lines.length - 1) / 2) * spacing : 0;
    return drawLine(panel, line, (value) => round(toX(value) + shift), toY);
  });
}

function watchPointer(svg, marks, onHover) {
  const ring = addShape(svg, "circle", { class: "hover", r: 7.5, fill: "none", stroke: INK, display: "none" });
  const show = (mark, event) => {
    ring.setAttribute("display", mark ? "inline" : "none");
    if (mark) ring.setAttribute("transform", `translate(${mark.x} ${mark.y})`);
    onHover(mark?.point, event);
  };
  const showNearest = (event) => {
    const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const distance = (mark) => Math.hypot(mark.x - pointer.x, mark.y - pointer.y);
    const nearest = marks.reduce((best, mark) => (distance(mark) <= distance(best) ? mark : best));
    show(distance(nearest) <= HOVER_RADIUS ? nearest : null, event);
  };
  svg.addEventListener("pointermove", showNearest);
  svg.addEventListener("click", showNearest); // a finger can't hover
  svg.addEventListener("pointerleave", (event) => show(null, event));
}

const isWide = (figure) => figure.panels.length > 2;

/** Every panel needs a point. Panels share y but fit their own x, whose range often differs from case to case. */
function drawFigure(figure, onHover) {
  const width = isWide(figure) ? 2 * FIGURE_WIDTH + 16 : FIGURE_WIDTH;
  const label = `${figure.title} ${figure.subtitle}`.replace(/\p{Cc}/gu, " ");
  const svg = addShape(null, "svg", {
    role: "img",
    "aria-label": label,
    "font-family": FONT,
    "font-size": 12,
    fill: MUTED,
  });
  addShape(svg, "rect", { width: "100%", height: "100%", fill: "#fff" });
  const title = shorten(figure.title, width * 0.5, "600 15px");
  const subtitleLeft = FIGURE_MARGIN + textWidth(title, "600 15px") + 8;
  addText(svg, title, FIGURE_MARGIN, 28, { fill: INK, "font-size": 15, "font-weight": 600 });
  addText(svg, shorten(figure.subtitle, width - subtitleLeft - 90), subtitleLeft, 28);
  const top = drawLegend(svg, figure, 38, width);

  const yScale = fitScale(
    figure.y,
    figure.panels.flatMap((panel) => panel.lines.flatMap((line) => line.points)),
    "y",
  );
  const yTitle = axisTitle(figure.y);
  const left = FIGURE_MARGIN + (yTitle ? 20 : 0) + extent(yScale.ticks.map((tick) => textWidth(tick.label)))[1] + 7;
  const rowCount = Math.ceil(figure.panels.length / 4);
  const columnCount = Math.ceil(figure.panels.length / rowCount);
  const columnWidth = (width - left - FIGURE_MARGIN + PANEL_GAP) / columnCount;
  const [headroom, height, footroom] = [figure.panels[0].title ? 26 : 14, figure.panelHeight ?? 200, 48];
  const rowHeight = headroom + height + footroom;
  const marks = figure.panels.flatMap((panel, index) => {
    const [row, column] = [Math.floor(index / columnCount), index % columnCount];
    const bottom = top + row * rowHeight + headroom + height;
    if (yTitle && column === 0) {
      const transform = `translate(${FIGURE_MARGIN + 9} ${bottom - height / 2}) rotate(-90)`;
      addText(svg, shorten(yTitle, height), 0, 0, { class: "y-title", fill: INK, transform, "text-anchor": "middle" });
    }
    const box = {
      left: left + column * columnWidth,
      width: columnWidth - PANEL_GAP,
      bottom,
      height,
      startsRow: column === 0,
    };
    return drawPanel(svg, figure, panel, yScale, box);
  });
  if (marks.length === 1) addText(svg, formatNumber(marks[0].point.y), marks[0].x + 12, marks[0].y + 4, { fill: INK });

  svg.setAttribute("viewBox", `0 0 ${width} ${top + rowCount * rowHeight}`);
  watchPointer(svg, marks, onHover);
  return svg;
}

function standaloneSvg(svg) {
  const copy = svg.cloneNode(true);
  copy.querySelector(".hover").remove();
  copy.setAttribute("width", svg.viewBox.baseVal.width);
  copy.setAttribute("height", svg.viewBox.baseVal.height);
  return new XMLSerializer().serializeToString(copy);
}
