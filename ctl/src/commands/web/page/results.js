// Results, as the report shows them, and the comparison of two jobs.

const COMPARED_PER_PAGE = 50;

function showLiveResults() {
  setTitle("Results");
  const fields = [field("jobs", "Jobs", { required: "", placeholder: "12, 13" }), field("where", "Where", { placeholder: "tp == 2" })];
  byId("page").append(filterForm("Show", ...fields));
  const place = region("report");
  // The report is drawn anew as points end, and then gets back what its reader has chosen.
  const choices = new Map();
  place.addEventListener("change", ({ target }) => {
    choices.delete(target.id);
    choices.set(target.id, target.selectedOptions[0].text);
  }, true);
  follow(
    () => (query.get("jobs") ? `results${location.search}` : null),
    (data) => {
      const [focused, scrolled] = [place.contains(document.activeElement) && document.activeElement.id, scrollY];
      const before = document.activeElement;
      place.replaceChildren(byId("report-sections").content.cloneNode(true));
      showReport(data);
      for (const [id, text] of [...choices]) {
        const option = [...(byId(id)?.options ?? [])].find((it) => it.text === text);
        if (!option || option.selected) continue;
        option.selected = true;
        byId(id).dispatchEvent(new Event("change"));
      }
      (byId(focused) ?? before).focus({ preventScroll: true });
      scrollTo(0, scrolled);
    },
  );
}

function showComparison() {
  setTitle("Compare", "Rows with the same parameters are paired. A ratio is the new value over the base.");
  const fields = [field("base", "Base job", { required: "", size: 8 }), field("new", "New job", { required: "", size: 8 })];
  byId("page").append(filterForm("Compare", ...fields));
  const place = region("comparison");
  follow(
    () => (query.get("base") && query.get("new") ? `compare${location.search}` : null),
    ({ pairs, notes }) => {
      const rows = pairs.flatMap(({ params, metrics }) => Object.entries(metrics).map(([metric, change]) => ({ params, metric, ...change })));
      const params = distinct(pairs.flatMap((pair) => Object.keys(pair.params)));
      const numbers = ["base", "new", "ratio", "low", "high", "p"].filter((name) => rows.some((row) => isPresent(row[name])));
      const columns = [
        ...params.map((name) => parameterColumn(name, (row) => ownValue(row.params, name), rows)),
        { name: "metric", text: (row) => row.metric },
        ...numbers.map((name) => numberColumn(name, (row) => row[name])),
      ];
      const both = new URLSearchParams({ jobs: `${query.get("base")},${query.get("new")}` });
      place.replaceChildren(
        ...notes.slice(0, 20).map(noteOf),
        rows.length > 0 ? pagedTable(columns, rows, COMPARED_PER_PAGE) : noteOf("No two successful rows have the same parameters."),
        element("div", { class: "pager" }, link(`/results?${both}`, "Both in one set of plots")),
      );
    },
  );
}
