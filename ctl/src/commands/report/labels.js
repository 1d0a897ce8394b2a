// Orders and shortens values that are text, such as the paths of checkpoints.

/** A common part that is shorter than this isn't worth cutting. */
const LEAST_CUT = 4;

const tokensOf = (text) => text.match(/\d+(?:\.\d+)*|\p{L}+|./gsu) ?? [];
const isDigits = (token) => /^\d/.test(token);

function compareTokens(a, b) {
  const [left, right] = [Number(a), Number(b)];
  // A version such as 0.10.2 is no number.
  return Number.isNaN(left - right) ? a.localeCompare(b, "en", { numeric: true }) : left - right;
}

/** Values that differ only in their numbers, in the order of those. Others keep the order that they were written in. */
function inNaturalOrder(values) {
  const tokens = new Map(values.map((value) => [value, tokensOf(value)]));
  const shapeOf = (value) => tokens.get(value).map((token) => (isDigits(token) ? "0" : token));
  if (new Set(values.map((value) => shapeOf(value).join(""))).size > 1) return values;
  const compare = (a, b) => tokens.get(a).reduce((order, token, i) => order || compareTokens(token, tokens.get(b)[i]), 0);
  return [...values].sort(compare);
}

/** Each value without the start and the end that all have, and the `pattern` of what was cut, if anything was. */
function cutCommonParts(values) {
  const lists = values.map(tokensOf);
  const room = lists.reduce((least, list) => Math.min(least, list.length), Infinity) - 1;
  const agreeAt = (index) => lists.every((list) => list.at(index) === lists[0].at(index));
  let [head, tail] = [0, 0];
  while (values.length > 1 && head < room && agreeAt(head)) head++;
  while (values.length > 1 && head + tail < room && agreeAt(-1 - tail)) tail++;
  const first = lists[0] ?? [];
  const [start, end] = [first.slice(0, head).join(""), first.slice(first.length - tail).join("")];
  if (start.length + end.length < LEAST_CUT) return { labels: values, pattern: null };
  return { labels: lists.map((list) => list.slice(head, list.length - tail).join("")), pattern: `${start}…${end}` };
}
