// The views, the tree and the header. The address names the view, so Back and reloading keep it.
const VIEWS = {
  questions: ["Questions", "The answers that should put most photos right. Press Update after about ten."],
  doubtful: ["Doubtful photos", "All photos without a label, the least sure first."],
  labels: ["Doubtful labels", "These photos have your label, but look like something else. The likeliest mistake is first. Confirm or move them."],
  changed: ["Changed by the update", "These photos are in another category than before."],
};
let drawn = {}, refreshing = Promise.resolve(), polling = 0, updatedAt = null, dismissed = false;

const hashOf = (query) => `#${new URLSearchParams(query)}`;
const parentOf = (name) => state.edges.find(([, child]) => child === name)?.[0];
const childrenOf = (name) => state.edges.filter(([parent]) => parent === name).map(([, child]) => child);
const groupNames = () => [...new Set(state.edges.map(([parent]) => parent))];
const badge = (text) => element("i", { className: "badge" }, text);

function currentView() {
  const { category, group, view } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (categoryNames().includes(category)) return { category };
  if (groupNames().includes(group)) return { group };
  return { view: Object.hasOwn(VIEWS, view) ? view : "questions" };
}

function drawSidebar() {
  const typed = $("search").value, categories = new Map(state.categories.map((c) => [c.name, c]));
  const children = Map.groupBy(state.edges, ([parent]) => parent), current = hashOf(currentView());
  const link = (query, name, ...parts) => element("a",
    { href: hashOf(query), className: "group" in query ? "group" : "", ariaCurrent: hashOf(query) === current ? "page" : null },
    element("span", { className: "name", title: name }, name), ...parts);
  const branches = (parent, above) => (children.get(parent) ?? []).flatMap(([, name]) => {
    const category = categories.get(name), found = above || matches(name, typed), below = category ? [] : branches(name, found);
    if (!category) return below.length ? [element("li", {}, link({ group: name }, name), element("ul", {}, ...below))] : [];
    return found ? [element("li", {}, link({ category: name }, name, category.new ? badge(category.suggestions.length ? `${category.suggestions[0].name}?` : "new") : "", element("small", {}, String(category.size))))] : [];
  });
  const counts = { questions: "", doubtful: "", labels: state.doubted, changed: state.changes?.photos ?? 0 }, top = branches(state.root, false);
  $("views").replaceChildren(...Object.entries(counts).filter(([, count]) => count !== 0)
    .map(([view, count]) => link({ view }, VIEWS[view][0], element("small", {}, String(count)))));
  $("tree").replaceChildren(top.length ? element("ul", {}, ...top) : element("p", { className: "quiet" }, "Nothing matches."));
}

function placeButton(name, stamp) {
  const options = { prompt: `Move ${name} under`, names: groupNames().filter((group) => group !== name), fresh: (typed) => `New group: ${typed}` };
  return button("Move in the tree…", () => choose(options, (to) => act(stamp, "place", { names: [name], to })), { id: "place" });
}

const title = (...parts) => element("h2", { tabIndex: -1 }, ...parts);

function categoryHeading({ name, size, labels, doubtful, mixed, placed, suggestions, new: isNew }, stamp) {
  const others = categoryNames().filter((other) => other !== name);
  const follow = ({ category }) => history.replaceState(null, "", hashOf({ category }));
  const rename = (options) => () => choose(options, (to) => act(stamp, "rename", { names: [name], to }, follow));
  const naming = (typed) => {
    const taken = others.find((other) => loosely(other) === loosely(typed));
    return taken ? `Merge it into ${taken}` : `Name it ${typed}`;
  };
  const accepting = ({ name: to, parent, score }, rank) => button(
    `${naming(to)} (${[state.root, parentOf(name)].includes(parent) ? "" : `in ${parent}, `}${percent(score)})`,
    () => act(stamp, "accept", { names: [name], to }, follow), { className: rank ? "" : "primary" });
  const parent = parentOf(name) === state.root ? "" : isNew && placed ? `suggested: in ${parentOf(name)}, ${percent(placed)} likely` : `in ${parentOf(name)}`;
  const facts = [counted(size, "photo"), labels && `${labels} with your label`, doubtful && `${doubtful} under 90% sure`, parent];
  return [
    title(name, ...[isNew && "new", mixed && "may be mixed"].filter(Boolean).flatMap((text) => [" ", badge(text)])),
    element("p", { className: "quiet" }, facts.filter(Boolean).join(" · ")),
    ...(suggestions.length ? [element("div", { className: "row", id: "suggestions" }, element("span", {}, "Suggested:"), ...suggestions.map(accepting))] : []),
    element("div", { className: "row" },
      button(isNew ? "Name…" : "Rename…", rename({ prompt: `Name ${name}`, names: [], fresh: naming }), { id: "rename", className: isNew && !suggestions.length ? "primary" : "" }),
      button("Merge into…", rename({ prompt: `Merge ${name} into`, names: others }), { id: "merge" }),
      button("Split…", () => openSplit(name, stamp), { id: "split" }), placeButton(name, stamp),
      button("Select all", () => select(shown.ids), { id: "all" })),
  ];
}

function heading({ category, group, view }, stamp) {
  if (category !== undefined) return categoryHeading(state.categories.find(({ name }) => name === category), stamp);
  if (group !== undefined) return [title(group), element("p", { className: "quiet" }, `A group of ${childrenOf(group).join(", ")}`), element("div", { className: "row" }, placeButton(group, stamp))];
  return [title(VIEWS[view][0]), element("p", { className: "quiet lead" }, VIEWS[view][1]), ...(view === "changed" ? changeList() : [])];
}

function changeList() {
  const { flows = [], appeared = [], gone = [] } = state.changes ?? {};
  const notes = [appeared.length && `New categories: ${appeared.join(", ")}`, gone.length && `Gone: ${gone.join(", ")}`];
  const lines = flows.map((flow) => element("li", {}, `${counted(flow.photos, "photo")}: ${flow.from ?? "added"} → ${flow.to}`));
  return [
    ...notes.filter(Boolean).map((note) => element("p", {}, note)),
    ...(lines.length ? [element("details", { id: "flows", className: "panel", open: true },
      element("summary", {}, `From where to where: ${counted(lines.length, "line")}`), element("ul", { tabIndex: 0 }, ...lines))] : []),
  ];
}

async function startUpdate(options = {}) {
  await ask("update", {}, options);
  [dismissed, updatedAt] = [false, "pending"];
  await refresh();
}

function updateNotice({ update, changes, round, stamp }) {
  const dismiss = button("Close", () => { dismissed = true; drawHeader(); keepFocus(); });
  if (update?.running) return [element("b", {}, "Updating"), element("progress", { value: update.done }), element("p", { className: "quiet" }, update.line)];
  if (!update || dismissed) return [];
  if (update.failed) {
    const skip = update.unreadable ? [button("Update without the unreadable photos", () => startUpdate({ skip_bad: true }), { className: "primary" })] : [];
    return [
      element("b", { className: "failed" }, "The update failed. Your corrections are kept."), element("p", { className: "message" }, update.line),
      element("div", { className: "row" }, ...skip, button("Try again", () => startUpdate()), dismiss),
    ];
  }
  if (stamp !== updatedAt || currentView().view !== "changed") return [];
  const outcome = changes ? `Round ${round} moved ${counted(changes.photos, "photo")}.` : "Nothing had changed, so the round is the same.";
  return [
    element("div", { className: "row" }, element("b", {}, outcome), dismiss),
    ...(update.warnings.length ? [element("p", { className: "quiet message" }, update.warnings.join("\n"))] : []),
  ];
}

function drawHeader() {
  const { update, pending, stamp } = state, running = Boolean(update?.running), notice = updateNotice(state);
  document.title = `${state.title} · Review · Taxoscope`;
  $("title").textContent = state.title;
  $("summary").textContent = `${counted(state.photos, "photo")} · ${counted(state.categories.length, "category", "categories")} (likely ${[...new Set(state.range)].join(" to ")}) · round ${state.round}`;
  if (state.check?.unreliable) $("summary").append(" · ", element("b", {}, "unreliable"));
  Object.assign($("check"), { hidden: !state.check, textContent: state.check?.text ?? "" });
  for (const [kind, word, saved] of [["undo", "Undo", rewindViewer], ["redo", "Redo"]]) {
    const step = state[kind], onclick = () => act(stamp, kind, { entry: step.entry }, saved);
    Object.assign($(kind), { onclick, disabled: !step || running, title: step ? `${word}: ${step.text}` : "" });
  }
  Object.assign($("update"), { disabled: running, textContent: pending ? `Update (${pending})` : "Update" });
  $("progress").replaceChildren(...notice);
  $("progress").hidden = !notice.length;
}

// If the element that had the focus has gone, its `successor` gets it, or else the title of what is on screen.
function keepFocus(successor) {
  const usable = (target) => target && target !== document.body && !target.disabled && target.checkVisibility();
  if (usable(document.activeElement)) return;
  const candidates = [successor && document.querySelector(successor), ...["#splitter [data-id]", "#question h3", "main h2"].map((selector) => document.querySelector(selector))];
  candidates.find(usable)?.focus({ preventScroll: true });
}

// An answer's button has no successor, since Enter on that would answer a question that has not been seen yet.
function successorOf({ id, hash }) {
  return hash ? `aside a[href="${hash}"]` : id && !id.startsWith("key-") ? `#${id}` : null;
}

function takeIn(latest) {
  if (state && state.pictures !== latest.pictures) { // An id means another photo in another round.
    [posed, drawn] = [null, {}];
    select([]);
    closeDialogs();
  }
  state = latest;
  clearTimeout(polling);
  if (state.update?.running) {
    [dismissed, updatedAt] = [false, "pending"];
    polling = setTimeout(refresh, 500);
  } else if (updatedAt === "pending") {
    updatedAt = state.stamp;
    if (!state.update?.failed && currentView().view !== "changed") history.pushState(null, "", hashOf({ view: "changed" }));
  }
}

// What has not changed is not drawn again, so it keeps its crosses, its selection and its scroll position.
async function redraw() {
  takeIn(await ask("overview"));
  drawHeader();
  const view = currentView(), due = { hash: hashOf(view), overview: JSON.stringify({ ...state, update: null }) }, again = drawn.hash === due.hash;
  if (again && drawn.overview === due.overview) return keepFocus();
  const emptied = () => { shown = NO_GRID; $("content").replaceChildren(); };
  const draw = "group" in view ? emptied : await (view.view === "questions" ? loadQuestion() : loadGrid(view, again));
  const successor = successorOf(document.activeElement);
  if (!again) select([]);
  drawn = due;
  drawSidebar();
  $("heading").replaceChildren(...heading(view, state.stamp));
  draw();
  if (!again) document.querySelector("main").scrollTop = 0;
  if ($("splitter").open) await redrawSplit();
  if ($("viewer").open) await drawViewer();
  keepFocus(successor);
}

// Refreshes take turns, so `state` stays the same from the start of one to its end.
const refresh = () => (refreshing = refreshing.then(redraw, redraw));

function showMenu(open) {
  $("menu").ariaExpanded = String(document.body.classList.toggle("menu", open));
  keepFocus();
}

const GRID_KEYS = {
  a: () => select(shown.ids), c: () => actOnSelection("confirm"), m: () => actOnSelection("move"), r: () => actOnSelection("reject"),
  escape: clearSelection,
};

// Returns what a key does outside a text field, if it does anything.
function shortcut({ key: pressed, ctrlKey, metaKey, altKey, shiftKey, target }) {
  const key = pressed.toLowerCase(), command = ctrlKey || metaKey, viewer = $("viewer").open;
  const pressing = (id) => $(id) && (() => $(id).disabled || $(id).onclick());
  if (altKey || $("chooser").open || ($("splitter").open && !viewer)) return null;
  if (key === "z" || (key === "y" && ctrlKey)) return pressing(shiftKey || key === "y" ? "redo" : "undo");
  if (command) return null;
  if (viewer) return pressing(`viewer-${key}`);
  const first = key.startsWith("arrow") && !target.dataset.id && !target.closest("#flows") && facesOf($("content"))[0];
  return first ? () => first.focus() : pressing(`key-${key}`) || (shown.ids.length && GRID_KEYS[key]);
}

// A held key would act on what has not been seen yet.
addEventListener("keydown", (event) => {
  if (!event.repeat || event.key !== "Enter") return;
  event.preventDefault();
  event.stopPropagation();
}, true);
document.onkeydown = (event) => {
  const run = !event.defaultPrevented && !event.target.matches("input") && shortcut(event);
  if (!run) return;
  event.preventDefault();
  if (!event.repeat) run();
};

// The up and down arrows walk the list. Enter in its search field opens an exact match, or else goes to the first one.
document.querySelector("aside").onkeydown = (event) => {
  const stops = [...event.currentTarget.querySelectorAll("a, input")], typed = $("search").value.trim();
  const entered = event.key === "Enter" && event.target === $("search"), step = entered ? 1 : { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step || event.isComposing) return;
  event.preventDefault();
  const category = entered ? exactMatch(categoryNames(), typed) : undefined;
  const exact = category !== undefined && stops.find(({ hash }) => hash === hashOf({ category }));
  (exact || stops[stops.indexOf(event.target) + step])?.focus();
  if (exact) exact.click();
};
document.querySelector("aside").onclick = (event) => { if (event.target.closest("a")) showMenu(false); };
$("update").onclick = () => startUpdate();
$("menu").onclick = () => showMenu();
$("search").oninput = drawSidebar;
$("chooser").onclose = $("splitter").onclose = () => keepFocus();
onhashchange = () => {
  closeDialogs();
  refresh();
};
document.onvisibilitychange = () => { if (!document.hidden) refresh(); };
refresh();
