// Elements and tables. Users' text enters the DOM only as text nodes and attribute values.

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
