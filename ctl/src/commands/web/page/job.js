// One job or point: its facts, its points, its log and its readings, and what can be done with it.

const READINGS = [
  ["use_pct", "GPU use, %"],
  ["memory_gib", "GPU memory, GiB"],
  ["power_w", "Power, W"],
];
const MAX_LIVE_SAMPLES = 3600;
const METRICS_SHOWN = 8;

/** It works through its attributes, since `update` keeps a button and changes those. */
const actionButton = (label, path, question = "") =>
  element("button", { type: "button", "data-post": path, "data-question": question }, label);

async function carryOut({ post, question }) {
  if (question && !confirm(question)) return;
  try {
    const { url, message } = await (await ask("POST", post)).json();
    if (url) element("a", { href: url, download: "" }).click();
    byId("status").textContent = message ?? "";
    setProblem(carryOut, null);
  } catch (error) {
    byId("status").textContent = "";
    setProblem(carryOut, sentence(error.message));
  }
}

function actionsOf(id, job) {
  const isLive = job.state === "pending" || job.state === "running";
  const [whole, point] = id.split(".");
  const outputs = ({ member, name }) =>
    actionButton(name ? `Download outputs of ${name}` : "Download outputs", `jobs/${id}/downloads?outputs=true&member=${member}`);
  const actions = [
    point && jobLink(whole, `Job ${whole}`),
    job.may_use && link(`/results?jobs=${id}`, "Results"),
    job.may_use && link(`/compare?new=${id}`, "Compare"),
    job.may_use && isLive && actionButton("Cancel", `jobs/${id}/cancel`, `Cancel job ${id}?`),
    job.may_use && isLive && !point && actionButton(...(job.is_held ? ["Release", `jobs/${id}/release`] : ["Hold", `jobs/${id}/hold`])),
    job.may_use && job.can_retry && actionButton("Retry", `jobs/${id}/retry`),
    ...job.outputs.map(outputs),
  ];
  return element("div", { class: "controls actions" }, ...actions.filter(Boolean));
}

function pointsTable(points) {
  const namesOf = (kind) => distinct(points.flatMap((point) => Object.keys(point[kind])));
  const metric = (name) => (point) => (isPresent(metricOf(point, name)) ? formatNumber(metricOf(point, name)) : null);
  const measured = namesOf("metrics").filter((name) => points.some(metric(name)));
  const columns = [
    ["point", (point) => jobLink(point.id)],
    ["state", (point) => stateOf(point.state)],
    ...namesOf("params").map((name) => [name, (point) => ownValue(point.params, name)]),
    ...measured.slice(0, METRICS_SHOWN).map((name) => [name, metric(name), "number"]),
    ["node", (point) => point.node],
    ["reason", (point) => point.reason, "prose"],
  ];
  return listing(columns, points);
}

function readingFigure(samples, [key, title]) {
  const describe = (sample) => [
    ["seconds", formatNumber(sample.seconds)],
    [title, formatNumber(sample[key])],
  ];
  const known = samples.filter((sample) => isPresent(sample[key]));
  const points = known.map((sample) => ({ x: sample.seconds, y: sample[key], description: describe(sample) }));
  const series = { label: "", ...seriesStyle(0, 1), marker: "" };
  const figure = {
    title,
    subtitle: "",
    x: { label: "seconds since its start", scale: "linear" },
    y: { scale: "linear", fromZero: true },
    series: [series],
    panels: [{ title: "", lines: [{ series, join: "line", points }] }],
    panelHeight: 130,
  };
  if (points.length < 2) return null;
  return element("figure", { class: "card", "data-title": title }, drawFigure(figure, (point, event) => showTooltip(point?.description, event)));
}

function followReadings(pathOf) {
  const place = region("readings");
  let earlier = { samples: [] };
  follow(pathOf, (readings) => {
    // Of a run that goes on, only the present is known, so the page collects it.
    if (readings.is_live && readings.attempt === earlier.attempt) {
      const before = earlier.samples.filter((sample) => sample.seconds < readings.samples[0].seconds);
      readings.samples.unshift(...before.slice(-MAX_LIVE_SAMPLES));
    }
    earlier = readings;
    const figures = READINGS.map((reading) => readingFigure(readings.samples, reading)).filter(Boolean);
    const scope = readings.is_live ? "Since this page was opened." : readings.is_group ? "Of its first node." : "";
    place.replaceChildren(figures.length > 0 ? section("Readings", noteOf(scope), element("div", { class: "charts" }, ...figures)) : "");
  });
}

function followLog(id, logsOf) {
  const place = region("log-section");
  const chosen = () => logsOf()[Number(query.get("log") ?? 0)];
  const part = () => `member=${chosen().member}&server=${chosen().server}`;
  follow(
    () => (chosen() ? `jobs/${id}/log?${part()}` : null),
    ({ text, is_cut, note }) => {
      const old = byId("log");
      const wasAtTheEnd = !old || old.scrollTop + old.clientHeight >= old.scrollHeight - 4;
      const choice = (log, index) => (log === chosen() ? element("strong", {}, log.name) : link(addressWith({ log: index }), log.name));
      const choices = logsOf().length > 1 ? logsOf().map(choice) : [];
      const controls = [...choices, actionButton("Download log", `jobs/${id}/downloads?${part()}`)];
      const log = element("pre", { id: "log", tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Log" }, text || "It has printed nothing.");
      const notes = [is_cut && "This is only its end.", note].filter(Boolean).join(" ");
      update(place, section("Log", element("div", { class: "controls actions" }, ...controls), noteOf(notes), element("div", { class: "card" }, log)));
      if (wasAtTheEnd) byId("log").scrollTop = byId("log").scrollHeight;
    },
  );
}

function showJob(id) {
  let job = { logs: [] };
  setTitle(`Job ${id}`);
  const [about, points] = [region("about"), region("points")];
  byId("page").addEventListener("click", ({ target }) => target.dataset.post && carryOut(target.dataset));
  follow(
    () => `jobs/${id}`,
    (found) => {
      job = found;
      setTitle(`Job ${id}: ${job.name}`, job.is_sweep ? job.progress : "");
      const facts = job.facts.filter(([name]) => name !== "id" && name !== "name");
      const shown = { state: () => stateOf(job.state), points: () => progressOf(job) };
      const list = definitionList(facts.map(([name, text]) => [name, ownValue(shown, name)?.() ?? text]), { class: "card" });
      const foreign = job.may_use ? "" : "This job is another user's, so you see only its state.";
      update(about, element("section", {}, actionsOf(id, job), noteOf(foreign), list));
    },
  );
  follow(
    () => (job.may_use && job.is_sweep ? `jobs/${id}/points${location.search}` : null),
    (found) => update(points, section("Points", pointsTable(found.points), pager(Math.ceil(job.total / found.page_size)))),
  );
  followLog(id, () => job.logs);
  followReadings(() => (job.logs.length > 0 ? `jobs/${id}/readings` : null));
}
