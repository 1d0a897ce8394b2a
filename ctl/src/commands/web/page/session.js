// Signing in, and asking the server. The session's key is kept for this origin alone.

const POLL_MS = 400;
const SESSION = "berth-session";

class Refusal extends Error {
  constructor(status, { error, takes_tokens }) {
    super(error);
    this.status = status;
    this.takesTokens = takes_tokens;
  }
}

/** Gives the response, which may be a 304 if there is a `tag`. */
async function ask(method, path, { body, tag } = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem(SESSION) ?? ""}` };
  if (tag) headers["If-None-Match"] = tag;
  const response = await fetch(`/api/${path}`, { method, headers, body }).catch(() => {
    throw new Error("ctl web can't be reached");
  });
  if (response.ok || response.status === 304) return response;
  throw new Refusal(response.status, await response.json().catch(() => ({ error: `HTTP ${response.status}` })));
}

const problems = new Map();

/** Each part of a page has its own, which stays until that part works again. */
function setProblem(part, text) {
  if (text) problems.set(part, text);
  else problems.delete(part);
  const all = distinct([...problems.values()]).join(" ");
  if (byId("problem").textContent !== all) byId("problem").textContent = all;
  byId("problem").hidden = !all;
}

const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

/** Calls `show` with each new answer. `pathOf` may change, and gives null while there is nothing to ask. */
async function follow(pathOf, show) {
  let [path, tag] = [null, null];
  for (let isFirst = true; ; isFirst = false) {
    if (pathOf() !== path) [path, tag] = [pathOf(), null];
    try {
      const response = path && (isFirst || !document.hidden) ? await ask("GET", path, { tag }) : null;
      if (response?.status === 200) show(await response.json());
      tag = response?.headers.get("ETag") ?? tag;
      setProblem(show, null);
    } catch (error) {
      if (error.status === 401) return location.reload();
      const isOutage = tag && !(error.status < 500);
      setProblem(show, sentence(error.message) + (isOutage ? " This is how it was." : ""));
    }
    await new Promise((resolve) => setTimeout(resolve, path ? POLL_MS : POLL_MS / 8));
  }
}

async function signIn(secret) {
  const { session } = await (await ask("POST", "session", { body: secret })).json();
  localStorage.setItem(SESSION, session);
}

async function signOut() {
  await ask("DELETE", "session").catch(() => {});
  localStorage.removeItem(SESSION);
  location.reload();
}

function showSignIn(takesTokens) {
  setTitle("Sign in");
  if (!takesTokens) {
    byId("page").append(element("section", {}, "Open the last link that ctl web has printed."));
    return;
  }
  const token = element("input", { id: "token", type: "password", required: "", autocomplete: "current-password" });
  const form = element("form", { class: "controls" }, element("label", {}, "Your token", token), submitButton("Sign in"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    signIn(token.value).then(
      () => location.reload(),
      (error) => setProblem(form, sentence(error.message)),
    );
  });
  byId("page").append(form);
  token.focus();
}

/** Gives who is signed in, or null once it has shown the way to do so. */
async function enter() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (key) history.replaceState(null, "", location.pathname + location.search);
  const refusal = key && (await signIn(key).catch((error) => error));
  try {
    return await (await ask("GET", "caller")).json();
  } catch (error) {
    if (refusal || error.status !== 401) setProblem(enter, sentence((refusal || error).message));
    if (error.status === 401) showSignIn(error.takesTokens);
    else setTimeout(() => location.reload(), 5000);
    return null;
  }
}
