// A grid of photos, and the selection in it.
const PAGE = 96, NO_GRID = { ids: [], photos: [] }, selection = new Set();
let shown = NO_GRID, anchor = null;

// A browser's own lazy loading fetches several screens ahead, and an action would wait behind all of those.
const nearScreen = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter(({ isIntersecting }) => isIntersecting)) {
    target.src = target.dataset.source;
    nearScreen.unobserve(target);
  }
}, { scrollMargin: "200px" });

// Only a photo that the last update has moved or added has `was`.
const originOf = ({ was }) => (was === undefined ? "" : was === null ? "newly added" : `was ${was}`);
const keyHint = (key) => element("kbd", { className: "keys" }, String(key));

function caption(photo, withCategory) {
  const own = photo.source === "user", doubtful = !own && photo.confidence < 0.5;
  const title = own ? "" : "How sure the model is";
  return element("figcaption", {},
    withCategory ? element("b", { className: "name", title: photo.category }, photo.category) : "",
    element("span", { className: `source ${photo.source}${doubtful ? " new" : ""}`, title }, own ? "your label" : `${percent(photo.confidence)} sure`),
    photo.flag ? ` · ${photo.flag}` : "",
    originOf(photo) && element("span", { className: "name" }, originOf(photo)));
}

// A tap puts the photo into `chosen`, or takes it out. Where nothing can be chosen, it opens the photo.
function tile(photo, ids, chosen = null, withCategory = false) {
  const open = () => openPhoto(ids, photo.id), picture = element("img", { alt: photo.path });
  picture.dataset.source = pictureOf(photo);
  nearScreen.observe(picture);
  const toggle = (event) => {
    const ends = [ids.indexOf(anchor), ids.indexOf(photo.id)].sort((a, b) => a - b);
    if (event.shiftKey && ends[0] >= 0) ids.slice(ends[0], ends[1] + 1).forEach((id) => chosen.add(id));
    else if (!chosen.delete(photo.id)) chosen.add(photo.id);
    anchor = photo.id;
    markChosen(face.closest(".grid"), chosen);
  };
  const face = chosen ? button(picture, toggle, { ariaPressed: String(chosen.has(photo.id)), ondblclick: open }) : button(picture, open);
  face.dataset.id = photo.id;
  face.onkeydown = (event) => {
    if (event.altKey) return;
    if (event.key === "Enter") open();
    else if (!event.key.startsWith("Arrow")) return;
    else moveFocus(face, event.key, event.shiftKey && chosen);
    event.preventDefault();
  };
  return element("figure", { className: "tile" }, face,
    button("⤢", open, { className: "zoom", ariaLabel: `Open ${photo.path}`, tabIndex: -1 }), caption(photo, withCategory));
}

const facesOf = (grid) => [...grid.querySelectorAll("[data-id]")];

function moveFocus(face, key, extending) {
  const grid = face.closest(".grid"), faces = facesOf(grid), columns = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const from = faces.indexOf(face), to = from + { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[key];
  if (!faces[to]) return;
  faces[to].focus();
  if (extending) faces.slice(Math.min(from, to), Math.max(from, to) + 1).forEach((passed) => extending.add(Number(passed.dataset.id)));
  if (extending) markChosen(grid, extending);
}

// The grid grows as far as that photo, if it must.
async function focusPhoto(id) {
  const within = $("splitter").open ? $("splitter") : $("content"), place = shown.ids.indexOf(id);
  if (within === $("content") && place >= shown.photos.length) await shown.grow(place + 1 - shown.photos.length);
  within.querySelector(`[data-id="${id}"]`)?.focus();
  keepFocus();
}

function markChosen(grid, chosen) {
  for (const face of facesOf(grid)) face.ariaPressed = String(chosen.has(Number(face.dataset.id)));
  $("bar").hidden = !selection.size;
  $("selected").textContent = counted(selection.size, "photo");
}

function select(ids) {
  selection.clear();
  ids.forEach((id) => selection.add(id));
  $("bar").hidden = !selection.size;
  if (shown !== NO_GRID) markChosen($("content"), selection);
}

// Returns what draws the grid. If this is the same view `again`, it keeps its length, its selection and its focus.
async function loadGrid(query, again) {
  const { stamp } = state, found = await ask("photos", { ...query, count: Math.max(PAGE, again ? shown.photos.length : 0) });
  const grid = element("div", { className: "grid" }), complete = () => found.photos.length >= found.ids.length;
  const add = (photos) => grid.append(...photos.map((photo) => tile(photo, found.ids, selection, !("category" in query))));
  const grow = async (count) => {
    const start = found.photos.length, { photos } = await ask("photos", { ...query, start, count: Math.max(PAGE, count) });
    if (start !== found.photos.length) return;
    if (photos.some(({ id }, place) => id !== found.ids[start + place])) return refresh(); // Another tab has changed the list.
    found.photos.push(...photos);
    add(photos);
    more.hidden = complete();
  };
  const more = button("Show more", () => grow(PAGE), { hidden: complete() });
  return () => {
    const faces = facesOf($("content")), focused = faces.indexOf(document.activeElement);
    const present = new Set(found.ids), earlier = new Map(shown.photos.map((photo) => [photo.id, photo]));
    for (const photo of found.photos) if (earlier.has(photo.id) && !sameAnswer(photo, earlier.get(photo.id))) present.delete(photo.id);
    add(found.photos);
    new IntersectionObserver(([seen]) => seen.isIntersecting && grow(PAGE), { root: document.querySelector("main"), rootMargin: "400px" }).observe(more);
    shown = { ...found, stamp, grow };
    $("content").replaceChildren(grid, element("div", { className: "row" }, found.ids.length ? more : "No photos here."));
    select([...selection].filter((id) => present.has(id)));
    if (again && focused >= 0) facesOf(grid)[Math.min(focused, found.photos.length - 1)]?.focus({ preventScroll: true });
  };
}

// The bar goes with the selection, so the focus moves from it to the first photo that was selected.
function clearSelection() {
  if ($("bar").contains(document.activeElement)) $("content").querySelector("[aria-pressed=true]")?.focus({ preventScroll: true });
  select([]);
}

// With nothing selected, a key acts on the photo that has the focus.
function actOnSelection(kind) {
  const focused = document.activeElement.dataset.id, photos = selection.size ? [...selection] : focused ? [Number(focused)] : [];
  if (!photos.length) return;
  const { stamp } = shown, doing = (to) => act(stamp, kind, { photos, to }, clearSelection);
  if (kind === "move") chooseCategory(`Move ${counted(photos.length, "photo")} to`, doing);
  else doing();
}

for (const kind of ["confirm", "move", "reject"]) $(kind).onclick = () => actOnSelection(kind);
$("clear").onclick = clearSelection;
