// The cluster: idle GPUs first, then the queue, then each node.

const RECENT_STRETCHES = 60;

function recentUse(percents) {
  const known = percents.filter(isPresent);
  if (known.length === 0) return "";
  const svg = addShape(null, "svg", {
    class: "recent-use",
    viewBox: `0 0 ${RECENT_STRETCHES} 100`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": `At most ${Math.max(...known)}% in the last ten minutes`,
  });
  const first = RECENT_STRETCHES - percents.length + 0.5;
  addShape(svg, "path", { d: percents.map((percent, index) => `M${first + index} 100v${-(percent ?? 0)}`).join("") });
  return svg;
}

function gpuTile(gpu) {
  const isIdle = gpu.idle_s >= 10;
  const gib = (mib) => (isPresent(mib) ? Math.round(mib / 1024) : MISSING);
  const readings = [
    isPresent(gpu.utilization_pct) && `${gpu.utilization_pct}%`,
    `${gib(gpu.memory_used_mib)} of ${gib(gpu.memory_total_mib)} GiB`,
    isPresent(gpu.power_w) && `${Math.round(gpu.power_w)} W`,
    isPresent(gpu.temperature_c) && `${gpu.temperature_c} °C`,
  ];
  const isAlone = gpu.holder && !gpu.shared_mib;
  const holder = isAlone ? [jobLink(gpu.holder, `${gpu.holder} ${gpu.holder_name}`), ` of ${gpu.holder_user}`] : [];
  const saysMore = !isAlone || gpu.reason !== `job ${gpu.holder}`;
  return element(
    "li",
    { class: isIdle ? "gpu is-idle" : "gpu" },
    recentUse(gpu.recent_use),
    element(
      "p",
      {},
      `GPU ${gpu.index} `,
      isIdle ? element("span", { class: "idle-time" }, `idle for ${formatSeconds(gpu.idle_s)}`) : stateOf(gpu.state),
    ),
    element("p", { class: "readings" }, readings.filter(Boolean).join(" · ")),
    element("p", {}, ...holder),
    element("p", {}, saysMore ? (gpu.reason ?? "") : ""),
  );
}

function nodeCard(node) {
  const labels = Object.entries(node.labels).map(([name, value]) => `${name}=${value}`);
  const about = [...distinct(node.gpus.map((gpu) => gpu.model)), ...labels, node.reason].filter(Boolean).join(" · ");
  const name = link(`/jobs?state=live&node=${encodeURIComponent(node.name)}`, node.name);
  const heading = element("h3", {}, name, " ", stateOf(node.state), " ", element("small", {}, about));
  return element("div", { class: "card" }, heading, element("ul", { class: "gpus" }, ...node.gpus.map(gpuTile)));
}

function showCluster() {
  const top = region("overview");
  byId("page").append(section("Nodes", filterForm("Find", field("node", "Name"))));
  const nodes = region("nodes");
  const tile = (count, what, kind = "") =>
    element("div", { class: `card ${kind}` }, element("strong", {}, count.toLocaleString("en")), what);
  const idleColumns = [
    ["job", (it) => jobLink(it.id)],
    ["name", (it) => it.name],
    ["user", (it) => it.user],
    ["GPUs", (it) => String(it.gpus), "number"],
    ["idle for", (it) => element("span", { class: "idle-time" }, formatSeconds(it.idle_s))],
    ["node", (it) => it.node],
  ];
  follow(
    () => `cluster${location.search}`,
    (cluster) => {
      const { gpus, idlers, queue } = cluster;
      setTitle("Cluster", [counted(cluster.node_count, "node"), counted(gpus, "GPU"), counted(cluster.live_jobs, "job")].join(" · "));
      const tiles = [
        tile(cluster.idle, "held and idle", cluster.idle > 0 ? "idle" : ""),
        tile(cluster.held - cluster.idle, "at work"),
        tile(cluster.free, "free"),
        tile(cluster.reserved, "reserved"),
        tile(cluster.unusable, "out of use"),
      ];
      update(
        top,
        element("section", { class: "tiles", "aria-label": "GPUs" }, ...tiles),
        element("div", {}, idlers.length > 0 ? section("Held and idle", listing(idleColumns, idlers)) : ""),
        section(
          "Queue",
          queue.length > 0 ? listing(JOB_COLUMNS, queue) : noteOf("No job waits."),
          cluster.has_longer_queue && element("div", { class: "pager" }, link("/jobs?state=live", "All jobs that wait or run")),
        ),
      );
      const cards = cluster.nodes.length > 0 ? cluster.nodes.map(nodeCard) : [noteOf("There is no such node.")];
      update(nodes, element("section", {}, ...cards), pager(cluster.pages));
    },
  );
}
