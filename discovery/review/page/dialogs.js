// Choosing a name, splitting a category, and one photo at full size.
const MOST_CHOICES = 200;
let splitting = null, viewing = null;

const button = (text, onclick, more = {}) => element("button", { type: "button", onclick, ...more }, text);
const closeDialogs = () => document.querySelectorAll("dialog").forEach((dialog) => dialog.close());

// The server takes names for the same if they differ only in case, spaces and underscores.
const loosely = (name) => name.normalize().toLowerCase().replace(/[\s_]+/g, " ");

// Returns the one name that `typed` spells in full. Failing a closer match, it ignores punctuation, and then a
// leading number, as in 039.Least_Flycatcher.
function exactMatch(names, typed) {
  const spelling = (name) => wordsOf(name).join(" "), unnumbered = (name) => spelling(name.replace(/^\d+[._-]/, ""));
  const tests = [
    (name) => name === typed, (name) => loosely(name) === loosely(typed),
    ...(spelling(typed) ? [spelling, unnumbered] : []).map((form) => (name) => form(name) === spelling(typed)),
  ];
  const found = tests.map((test) => names.filter(test)).find(({ length }) => length);
  return found?.length === 1 ? found[0] : undefined;
}

// Calls `chosen` with one of `names`, with a typed name if `fresh` words that choice, or with null for no name.
// Enter takes the marked choice, which is never a partial match unless an arrow key has marked it.
function choose({ prompt, names, fresh, nameless }, chosen) {
  const input = $("typed"), options = () => [...$("choices").children];
  let marked = -1;
  const mark = (place) => {
    marked = place;
    options().forEach((option, other) => { option.ariaSelected = String(other === place); });
    input.setAttribute("aria-activedescendant", options()[place]?.id ?? "");
    options()[place]?.scrollIntoView({ block: "nearest" });
  };
  const list = () => {
    const typed = input.value.trim(), exact = exactMatch(names, typed);
    const others = names.filter((name) => name !== exact && matches(name, typed));
    const first = [
      ...(exact === undefined ? [] : [[exact, exact]]),
      ...(fresh && typed && loosely(exact ?? "") !== loosely(typed) ? [[fresh(typed), typed]] : []),
    ];
    const choices = [
      ...first, ...others.slice(0, MOST_CHOICES).map((name) => [name, name]),
      ...(nameless && !typed ? [["A new category, to be named later", null]] : []),
    ];
    $("choices").replaceChildren(...choices.map(([text, name], place) =>
      button(text, () => { $("chooser").close(); chosen(name); }, { id: `choice-${place}`, role: "option" })));
    $("choices").scrollTop = 0;
    $("unlisted").textContent = others.length > MOST_CHOICES ? `Type to find the other ${others.length - MOST_CHOICES}.`
      : typed && !choices.length ? "Nothing matches." : "";
    mark(first.length ? 0 : -1);
  };
  $("prompt").replaceChildren(breakable(prompt));
  Object.assign(input, { value: "", oninput: list, placeholder: fresh ? "Type a name" : "Find a category" });
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step || event.isComposing) return;
    event.preventDefault();
    mark(Math.min(Math.max(0, marked + step), options().length - 1));
  };
  input.form.onsubmit = (event) => {
    event.preventDefault();
    if (marked >= 0) options()[marked].click();
    else if (input.value.trim() && options().length) mark(0);
  };
  $("chooser").showModal();
  list();
}
$("cancel").onclick = () => $("chooser").close();

function chooseCategory(prompt, chosen) {
  choose({ prompt, names: categoryNames(), fresh: (name) => `New category: ${name}`, nameless: true }, chosen);
}

async function openSplit(name, stamp) {
  splitting = { name, odd: new Set(), ...await ask("parts", { category: name }) };
  drawSplit(stamp, splitting.staying, splitting.leaving);
  $("splitter").showModal();
  $("splitter").scrollTop = 0;
}

function drawSplit(stamp, staying, leaving) {
  const { name, odd, size } = splitting, fitting = (photos) => idsOf(photos).filter((id) => !odd.has(id));
  const part = (title, photos) => element("div", {}, element("h4", {}, title),
    element("div", { className: "grid small odd" }, ...photos.map((photo) => tile(photo, idsOf(photos), odd))));
  const split = (to) => act(stamp, "split", { names: [name], photos: fitting(leaving), staying: fitting(staying), to }, closeDialogs);
  const askName = () => (fitting(leaving).length ? chooseCategory("What are the photos that leave?", split)
    : say("No photo is left to leave. Tap one to take its cross away.", true));
  $("splitter").replaceChildren(
    element("h3", {}, `Split ${name}`),
    element("p", { className: "quiet" }, "These are the clearest photos of its two parts. Tap any that do not fit. The others become your labels. Update moves the photos that clearly belong with them, and the questions ask about the rest."),
    element("div", { className: "pair" }, part("Stay", staying), part(size > splitting.leaving.length ? `Leave: ${leaving.length} of perhaps ${size}` : "Leave", leaving)),
    element("div", { className: "row" }, button("Split…", askName, { className: "primary" }), button("Cancel", () => $("splitter").close())),
  );
}

// A photo that has been corrected, in the viewer or elsewhere, leaves the dialog. The rest then hold for the new stamp.
async function redrawSplit() {
  const { stamp } = state, [staying, leaving] = await Promise.all([splitting.staying, splitting.leaving].map(uncorrected));
  if (categoryNames().includes(splitting.name)) drawSplit(stamp, staying, leaving);
  else $("splitter").close();
}

// The viewer keeps the order that `ids` had when it opened, although corrections change that of the grid.
function openPhoto(ids, id) {
  viewing = { ids, place: ids.indexOf(id), corrected: [] };
  return drawViewer();
}

function aboutPhoto(photo, doing) {
  const { alternatives, nearest, doubted } = photo;
  const notes = [
    originOf(photo),
    photo.copy_of ? `A copy of ${photo.copy_of}` : photo.flag && `Marked as ${photo.flag}`,
    photo.missing && "The original has moved or changed. This is the run's smaller copy.",
  ];
  const doubt = doubted && alternatives.length && `It looks like ${alternatives[0].name}. Move it, or confirm its label to settle the doubt.`;
  return [
    element("h3", {}, photo.category),
    element("p", { className: `source ${photo.source}` }, photo.source === "user" ? "Your label" : `The model's answer, ${percent(photo.confidence)} sure`),
    element("div", { className: "row" },
      button("Confirm", () => doing("confirm"), { id: "viewer-c", className: "primary", title: "Key: C" }),
      button("Move to…", () => chooseCategory("Move this photo to", (to) => doing("move", { to })), { id: "viewer-m", title: "Key: M" }),
      button("Reject", () => doing("reject"), { id: "viewer-r", title: "Key: R" })),
    ...(doubt ? [element("p", { className: "new" }, doubt)] : []),
    ...notes.filter(Boolean).map((note) => element("p", { className: "quiet" }, note)),
    ...(alternatives.length ? [element("h4", {}, "Or move it to")] : []),
    element("div", { className: "row" }, ...alternatives.map(({ name, chance }, place) =>
      element("button", { id: `viewer-${place + 1}`, onclick: () => doing("move", { to: name }) }, keyHint(place + 1), `${name} ${percent(chance)}`))),
    ...(nearest.length ? [element("h4", {}, doubted ? "Nearest labelled photos of other classes" : "Nearest labelled photos")] : []),
    element("div", { className: "nearest" }, ...nearest.map((near) =>
      element("div", {}, element("img", { src: pictureOf(near), alt: near.path, title: near.path }), element("small", { className: "name" }, near.category)))),
  ];
}

async function drawViewer() {
  const own = viewing, { ids, place } = own, { stamp } = state, wasOpen = $("viewer").open, photo = await detailsOf(ids[place]);
  if (own !== viewing || place !== own.place || (wasOpen && !$("viewer").open)) return;
  const doing = (kind, more) => act(stamp, kind, { photos: [photo.id], ...more }, () => {
    own.corrected.push(place);
    if (place + 1 < ids.length) own.place = place + 1;
    else $("viewer").close();
  });
  const step = (by) => {
    if (ids[own.place + by] === undefined) return;
    own.place += by;
    drawViewer();
  };
  showInViewer({ source: pictureOf(photo, { full: true }), preview: pictureOf(photo), path: photo.path, place, count: ids.length }, step, aboutPhoto(photo, doing));
}

// An undo in the viewer goes back to the photo that was corrected last.
function rewindViewer() {
  if ($("viewer").open) viewing.place = viewing.corrected.pop() ?? viewing.place;
}

$("viewer").onclose = () => { if (!$("viewer").open) focusPhoto(viewing.ids[viewing.place]); };
