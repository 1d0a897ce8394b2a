// The list of jobs, the newest first.

const STATES = ["pending", "running", "succeeded", "failed", "timed_out", "cancelled", "skipped", "lost"];

function progressOf({ done, total }) {
  return element("span", {}, element("progress", { max: total, value: done, "aria-label": "Points done" }), `${done}/${total}`);
}

const JOB_COLUMNS = [
  ["job", (job) => jobLink(job.id)],
  ["name", (job) => job.name],
  ["user", (job) => link(`/jobs?user=${encodeURIComponent(job.user)}`, job.user)],
  ["state", (job) => stateOf(job.state)],
  ["done", (job) => (job.total > 1 ? progressOf(job) : null)],
  ["submitted", (job) => formatTime(job.submitted_at)],
  ["elapsed", (job) => job.elapsed],
  ["limit", (job) => job.limits],
  ["where or why", (job) => job.where_or_why, "prose"],
];

function showJobList() {
  setTitle("Jobs");
  const state = element("select", { name: "state" }, new Option("any", ""), new Option("waiting or running", "live"));
  state.append(...STATES.map((word) => new Option(word.replace("_", " "), word)));
  state.value = query.get("state") ?? "";
  const fields = [field("name", "Name"), field("user", "User"), element("label", {}, "State", state), field("node", "Node")];
  byId("page").append(filterForm("Filter", ...fields));
  const list = region("job-list");
  follow(
    () => `jobs${location.search}`,
    ({ jobs, has_older }) => {
      const links = [
        query.has("before") && link(addressWith({ before: null }), "Newest"),
        has_older && link(addressWith({ before: jobs.at(-1).id }), "Older"),
      ];
      const table = jobs.length > 0 ? listing(JOB_COLUMNS, jobs) : noteOf("No job matches.");
      update(list, table, element("div", { class: "pager" }, ...links.filter(Boolean)));
    },
  );
}
