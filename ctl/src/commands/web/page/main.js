// Chooses the page by its address.

async function showPage() {
  // A link with a new key differs only after the `#`, for which a browser loads nothing.
  addEventListener("hashchange", () => location.hash.startsWith("#key=") && location.reload());
  const caller = await enter();
  if (!caller) return;
  byId("caller").append(caller.name, button("Sign out", signOut));
  const [page = "", id] = location.pathname.split("/").filter(Boolean);
  for (const anchor of document.querySelectorAll("nav a")) {
    if (anchor.pathname === `/${page}`) anchor.setAttribute("aria-current", "page");
  }
  if (id) showJob(id);
  else ({ "": showCluster, jobs: showJobList, results: showLiveResults, compare: showComparison })[page]();
}

showPage();
