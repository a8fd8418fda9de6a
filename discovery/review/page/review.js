// The views, the tree and the header. The address names the view, so Back and reloading keep it.
const VIEWS = {
  questions: ["Questions", "The answers that should put most photos right. Press Update after about ten."],
  doubtful: ["Doubtful photos", "All photos without a label, the least sure first."],
  labels: ["Doubtful labels", "These photos have your label, but look like something else. Confirm or move them."],
  changed: ["Changed by the update", "These photos are in another category than before."],
};
let drawn = null, turn = 0, polling = 0;

const hashOf = (query) => `#${new URLSearchParams(query)}`;
const parentOf = (name) => state.edges.find(([, child]) => child === name)?.[0];
const childrenOf = (name) => state.edges.filter(([parent]) => parent === name).map(([, child]) => child);
const groupNames = () => [...new Set(state.edges.map(([parent]) => parent))];

function currentView() {
  const { category, group, view } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (categoryNames().includes(category)) return { category };
  if (groupNames().includes(group)) return { group };
  return { view: Object.hasOwn(VIEWS, view) ? view : "questions" };
}

function link(query, className, ...parts) {
  const href = hashOf(query);
  return element("a", { href, className, ariaCurrent: href === hashOf(currentView()) ? "page" : null }, ...parts);
}

function drawSidebar() {
  const typed = $("search").value.trim().toLowerCase(), categories = new Map(state.categories.map((c) => [c.name, c]));
  const children = Map.groupBy(state.edges, ([parent]) => parent);
  const branches = (parent, matched) => (children.get(parent) ?? []).flatMap(([, name]) => {
    const category = categories.get(name), matches = matched || name.toLowerCase().includes(typed);
    const below = category ? [] : branches(name, matches);
    if (!category) return below.length ? [element("li", {}, link({ group: name }, "group", name), element("ul", {}, ...below))] : [];
    const badge = category.new ? element("i", { className: "badge" }, "new") : "";
    return matches ? [element("li", {}, link({ category: name }, "", name, badge, element("small", {}, String(category.size))))] : [];
  });
  const counts = { questions: "", doubtful: "", labels: state.doubted, changed: state.changes?.photos ?? 0 };
  $("views").replaceChildren(...Object.entries(counts).filter(([, count]) => count !== 0)
    .map(([view, count]) => link({ view }, "", VIEWS[view][0], element("small", {}, String(count)))));
  $("tree").replaceChildren(element("ul", {}, ...branches(state.root, false)));
}

function placeButton(name) {
  const options = { prompt: `Move ${name} under`, names: groupNames().filter((group) => group !== name), fresh: (typed) => `New group: ${typed}` };
  return button("Move in the tree…", () => choose(options, (to) => act("place", { names: [name], to })));
}

function categoryHeading({ name, size, labels, doubtful, mixed, placed, new: isNew }) {
  const follow = ({ category }) => history.replaceState(null, "", hashOf({ category }));
  const rename = (options) => () => choose(options, (to) => act("rename", { names: [name], to }, follow));
  const naming = (typed) => {
    const taken = categoryNames().find((other) => other !== name && other.toLowerCase() === typed.toLowerCase());
    return taken ? `Merge it into ${taken}` : `Name it ${typed}`;
  };
  const parent = parentOf(name) === state.root ? "" : labels ? `in ${parentOf(name)}` : `suggested: in ${parentOf(name)}${placed ? `, ${percent(placed)} likely` : ""}`;
  const facts = [counted(size, "photo"), labels && `${labels} labelled`, doubtful && `${doubtful} under 90% sure`, parent];
  return [
    element("h2", {}, name, " ", mixed ? element("i", { className: "badge" }, "may be mixed") : ""),
    element("p", { className: "quiet" }, facts.filter(Boolean).join(" · ")),
    element("div", { className: "row" },
      button(isNew ? "Name…" : "Rename…", rename({ prompt: `Name ${name}`, names: [], fresh: naming }), { className: isNew ? "primary" : "" }),
      button("Merge into…", rename({ prompt: `Merge ${name} into`, names: categoryNames().filter((other) => other !== name) })),
      button("Split…", () => openSplit(name)), placeButton(name), button("Select all", () => select(shown.ids))),
  ];
}

function heading({ category, group, view }) {
  if (category !== undefined) return categoryHeading(state.categories.find(({ name }) => name === category));
  if (group !== undefined) return [element("h2", {}, group), element("p", { className: "quiet" }, `A group of ${childrenOf(group).join(", ")}`), element("div", { className: "row" }, placeButton(group))];
  return [element("h2", {}, VIEWS[view][0]), element("p", { className: "quiet row" }, VIEWS[view][1]), ...(view === "changed" ? changeList() : [])];
}

function changeList() {
  const { flows = [], appeared = [], gone = [] } = state.changes ?? {};
  const lines = [
    ...flows.map((flow) => `${counted(flow.photos, "photo")}: ${flow.from ?? "added"} → ${flow.to}`),
    appeared.length && `New categories: ${appeared.join(", ")}`, gone.length && `Gone: ${gone.join(", ")}`,
  ];
  return [element("ul", {}, ...lines.filter(Boolean).map((line) => element("li", {}, line)))];
}

function drawHeader() {
  const { update, undo, pending, changes } = state;
  document.title = `${state.title} · Review · Taxoscope`;
  $("title").textContent = state.title;
  $("summary").textContent = `${counted(state.photos, "photo")} · ${counted(state.categories.length, "category", "categories")} (likely ${state.range.join(" to ")}) · round ${state.round}`;
  Object.assign($("undo"), { disabled: !undo || update?.running, title: undo ? `Undo: ${undo.text}` : "" });
  Object.assign($("update"), { disabled: update?.running, textContent: pending ? `Update (${pending})` : "Update", title: "Sort all photos again, with your corrections" });
  const outcome = changes ? `Round ${state.round} moved ${counted(changes.photos, "photo")}.` : "Nothing had changed, so the round is the same.";
  const lines = !update ? [] : update.running ? [element("b", {}, "Updating"), element("progress", { value: update.done }), element("p", { className: "quiet" }, update.line)]
    : update.failed ? [element("b", { className: "failed" }, "The update failed. Your corrections are kept."), element("p", {}, update.line)]
    : [element("b", {}, outcome), ...update.warnings.map((warning) => element("p", { className: "quiet" }, warning))];
  $("progress").replaceChildren(...lines);
  $("progress").hidden = !lines.length || !(update.running || update.failed || currentView().view === "changed");
}

async function refresh() {
  const own = ++turn, before = state, latest = await ask("overview");
  if (own !== turn) return;
  state = latest;
  if (before && before.stamp !== state.stamp) {
    selection.clear();
    closeDialogs();
  }
  if (before?.update?.running && !state.update?.running && !state.update?.failed) history.pushState(null, "", hashOf({ view: "changed" }));
  drawHeader();
  clearTimeout(polling);
  if (state.update?.running) polling = setTimeout(refresh, 500);
  const view = currentView(), again = drawn === hashOf(view);
  if (again && before?.update?.running && state.update?.running) return;
  const draw = "group" in view ? () => $("content").replaceChildren() : await (view.view === "questions" ? loadQuestion() : loadGrid(view, again));
  if (own !== turn) return;
  if (!again) select([]);
  drawn = hashOf(view);
  drawSidebar();
  $("heading").replaceChildren(...heading(view));
  draw();
  if (!again) document.querySelector("main").scrollTop = 0;
}

function showMenu(open) {
  $("menu").ariaExpanded = String(document.body.classList.toggle("menu", open));
}

const KEYS = {
  a: () => select(shown.ids), c: () => actOnSelection("confirm"), m: () => actOnSelection("move"), r: () => actOnSelection("reject"),
  z: () => $("undo").click(), escape: () => select([]),
};
document.onkeydown = (event) => {
  const key = event.key.toLowerCase(), plain = !(event.ctrlKey || event.metaKey || event.altKey) || key === "z";
  if (event.repeat && !key.startsWith("arrow")) return; // a held key would act on what has not been seen yet
  if (!plain || event.target.matches("input") || document.querySelector("dialog[open]")) return;
  const first = key.startsWith("arrow") && !event.target.dataset.id && facesOf($("content"))[0];
  const answer = $(`key-${key}`), own = shown.ids.length || key === "z" ? KEYS[key] : null;
  if (!(first || answer || own)) return;
  event.preventDefault();
  if (first) first.focus();
  else if (answer) answer.click();
  else own();
};
$("undo").onclick = () => act("undo", { entry: state.undo.entry });
$("update").onclick = async () => {
  await ask("update", {}, {});
  await refresh();
};
$("menu").onclick = () => showMenu();
$("search").oninput = drawSidebar;
document.querySelector("aside").onclick = (event) => { if (event.target.closest("a")) showMenu(false); };
onhashchange = () => {
  closeDialogs();
  refresh();
};
document.onvisibilitychange = () => { if (!document.hidden) refresh(); };
refresh();
