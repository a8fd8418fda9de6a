// A grid of photos, and the selection in it.
const PAGE = 96, selection = new Set();
let shown = { ids: [], photos: [] }, anchor = null;

// A browser's own lazy loading fetches several screens ahead, and an action would wait behind all of those.
const nearScreen = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter(({ isIntersecting }) => isIntersecting)) {
    target.src = target.dataset.source;
    nearScreen.unobserve(target);
  }
}, { scrollMargin: "200px" });

// A tap puts the photo into `chosen`, or takes it out.
function tile(photo, among, chosen, withCategory = false) {
  const open = () => openPhoto(among, among.indexOf(photo));
  const words = [withCategory && photo.category, photo.flag, photo.labelled ? "labelled" : percent(photo.confidence)];
  const picture = element("img", { alt: photo.path });
  picture.dataset.source = pictureOf(photo);
  nearScreen.observe(picture);
  const face = button(picture, (event) => {
    const ends = [among.findIndex(({ id }) => id === anchor), among.indexOf(photo)].sort((a, b) => a - b);
    if (event.shiftKey && ends[0] >= 0) among.slice(ends[0], ends[1] + 1).forEach(({ id }) => chosen.add(id));
    else if (!chosen.delete(photo.id)) chosen.add(photo.id);
    anchor = photo.id;
    markChosen(face.closest(".grid"), chosen);
  }, { ariaPressed: String(chosen.has(photo.id)), ondblclick: open });
  face.dataset.id = photo.id;
  face.onkeydown = (event) => {
    if (event.key === "Enter") open();
    else if (!event.key.startsWith("Arrow")) return;
    else moveFocus(face, event.key, event.shiftKey && chosen);
    event.preventDefault();
  };
  return element("figure", { className: "tile" }, face,
    button("⤢", open, { className: "zoom", ariaLabel: `Open ${photo.path}`, tabIndex: -1 }),
    element("figcaption", { className: photo.confidence < 0.5 ? "doubtful" : "" }, words.filter(Boolean).join(" · ")));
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

function markChosen(within = $("content"), chosen = selection) {
  for (const face of facesOf(within)) face.ariaPressed = String(chosen.has(Number(face.dataset.id)));
  $("bar").hidden = !selection.size;
  $("selected").textContent = counted(selection.size, "photo");
}

function select(ids) {
  selection.clear();
  ids.forEach((id) => selection.add(id));
  markChosen();
}

// Returns what draws it, with as many photos as were there if this is the same view again.
async function loadGrid(query, again) {
  const found = await ask("photos", { ...query, count: Math.max(PAGE, again ? shown.photos.length : 0) });
  return () => {
    const focused = facesOf($("content")).indexOf(document.activeElement), present = new Set(found.ids);
    const tiles = (photos) => photos.map((photo) => tile(photo, found.photos, selection, !("category" in query)));
    const grid = element("div", { className: "grid" }, ...tiles(found.photos));
    const more = button("Show more", async () => {
      more.disabled = true;
      const { photos } = await ask("photos", { ...query, start: found.photos.length });
      found.photos.push(...photos);
      grid.append(...tiles(photos));
      Object.assign(more, { disabled: false, hidden: found.photos.length >= found.ids.length });
    }, { hidden: found.photos.length >= found.ids.length });
    new IntersectionObserver(([seen]) => seen.isIntersecting && more.click(), { root: document.querySelector("main"), rootMargin: "400px" }).observe(more);
    shown = found;
    $("content").replaceChildren(grid, element("div", { className: "row" }, found.ids.length ? more : "No photos here."));
    select([...selection].filter((id) => present.has(id)));
    if (again && focused >= 0) facesOf(grid)[Math.min(focused, found.photos.length - 1)]?.focus({ preventScroll: true });
  };
}

// With nothing selected, a key acts on the photo that has the focus.
function actOnSelection(kind) {
  const focused = document.activeElement.dataset.id, photos = selection.size ? [...selection] : focused ? [Number(focused)] : [];
  if (!photos.length) return;
  if (kind === "move") chooseCategory(`Move ${counted(photos.length, "photo")} to`, (to) => act(kind, { photos, to }));
  else act(kind, { photos, seen: Object.fromEntries(shown.photos.map(({ id, category }) => [id, category])) });
}

for (const kind of ["confirm", "move", "reject"]) $(kind).onclick = () => actOnSelection(kind);
$("clear").onclick = () => select([]);
