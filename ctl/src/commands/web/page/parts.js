// What the pages are made of. As in the report, users' text enters only as text nodes and attribute values.

const query = new URLSearchParams(location.search);

function setTitle(title, summary = "") {
  document.title = `${title} · Berth`;
  update(byId("title"), title);
  update(byId("summary"), summary);
}

/** Makes `target` hold these children, and keeps the nodes that it can, and so the focus and the selection. */
function update(target, ...children) {
  const wanted = [...element("div", {}, ...children.filter(Boolean)).childNodes];
  wanted.forEach((node, index) => {
    const present = target.childNodes[index];
    if (!present) target.append(node);
    else if (present.nodeName !== node.nodeName) present.replaceWith(node);
    else if (node.nodeType === Node.TEXT_NODE) {
      if (present.data !== node.data) present.data = node.data;
    } else if (!present.isEqualNode(node)) {
      for (const { name } of [...present.attributes]) if (!node.hasAttribute(name)) present.removeAttribute(name);
      for (const { name, value } of node.attributes) present.setAttribute(name, value);
      update(present, ...node.childNodes);
    }
  });
  while (target.childNodes.length > wanted.length) target.lastChild.remove();
}

/** Adds an empty part to the page. */
function region(id) {
  const made = element("div", { id });
  byId("page").append(made);
  return made;
}

const section = (title, ...children) => element("section", {}, element("h2", {}, title), ...children.filter(Boolean));
const noteOf = (text) => element("p", { class: "note" }, text);
const link = (href, text) => element("a", { href }, text);
const jobLink = (id, text = id) => link(`/jobs/${id}`, text);
const stateOf = (word) => element("span", { class: `state ${word}` }, word.replace("_", " "));
const submitButton = (label) => element("button", { type: "submit" }, label);

function formatSeconds(seconds) {
  const [days, hours, minutes] = [seconds / 86400, (seconds / 3600) % 24, (seconds / 60) % 60].map(Math.floor);
  if (days > 0) return `${days}d ${hours}h`;
  if (hours > 0) return `${hours}h ${minutes}m`;
  return minutes > 0 ? `${minutes}m` : `${seconds}s`;
}

/** A column is [name, cell(item), class]. One in which no item has anything is left out. */
function listing(columns, items) {
  const shown = columns.filter(([, cell]) => items.some((item) => isPresent(cell(item))));
  const head = shown.map(([name, , kind = ""]) => element("th", { scope: "col", class: kind }, name));
  const row = (item) =>
    element("tr", {}, ...shown.map(([, cell, kind = ""]) => element("td", { class: kind }, cell(item) ?? "")));
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...items.map(row)));
  return element("div", { class: "card" }, element("div", { class: "scroller" }, table));
}

/** Gives this page's address with other values after the `?`. */
function addressWith(changes) {
  const changed = new URLSearchParams(query);
  for (const [name, value] of Object.entries(changes)) {
    if (value) changed.set(name, value);
    else changed.delete(name);
  }
  return `${location.pathname}?${changed}`;
}

function pager(pages) {
  const page = Number(query.get("page") ?? 0);
  const parts = [
    pages > 1 && `Page ${page + 1} of ${pages}`,
    page > 0 && link(addressWith({ page: page - 1 }), "Previous"),
    page + 1 < pages && link(addressWith({ page: page + 1 }), "Next"),
  ];
  return element("div", { class: "pager" }, ...parts.filter(Boolean));
}

function field(name, label, attributes = {}) {
  return element("label", {}, label, element("input", { name, value: query.get(name) ?? "", ...attributes }));
}

/** Its values go into the address, where they stay for a bookmark or a colleague. */
const filterForm = (label, ...fields) => element("form", { class: "controls" }, ...fields, submitButton(label));
