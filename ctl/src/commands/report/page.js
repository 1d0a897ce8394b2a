// Builds the page: the record of what ran and where, around the figures.

const RESULTS_PER_PAGE = 25;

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
    { name: "reused_from", text: (row) => row.reused_from },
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
  document.querySelector(`nav a[href="#${id}"]`)?.toggleAttribute("hidden", true);
}

function showReport(data) {
  const report = analyse(data);
  showHeader(report);
  if (report.searches.length > 0) showAnswers(report);
  else hideSection("answer");
  const tradeoff = chooseTradeoff(report);
  if (tradeoff) showLatency(report, tradeoff);
  else hideSection("latency");
  if (data.power?.curves.length > 0) showPower(report, data.power, data.power.curves[0]);
  else hideSection("power");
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
  document.body.dataset.ready = "true";
}

addEventListener("scroll", () => showTooltip(null));
