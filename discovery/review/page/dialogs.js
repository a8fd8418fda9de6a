// Choosing a name, splitting a category, and one photo at full size.
const button = (text, onclick, more = {}) => element("button", { type: "button", onclick, ...more }, text);
const closeDialogs = () => document.querySelectorAll("dialog").forEach((dialog) => dialog.close());

// Calls `chosen` with one of `names`, with a typed name if `fresh` words that choice, or with null for no name.
function choose({ prompt, names, fresh, nameless }, chosen) {
  const pick = (name) => () => { $("chooser").close(); chosen(name); };
  const list = () => {
    const typed = $("typed").value.trim(), lower = typed.toLowerCase();
    const found = names.filter((name) => name.toLowerCase().includes(lower));
    const same = found.find((name) => name.toLowerCase() === lower);
    const own = fresh && typed && !same ? [button(fresh(typed), pick(typed))] : [];
    const others = found.filter((name) => name !== same).slice(0, 200).map((name) => button(name, pick(name)));
    $("choices").replaceChildren(
      ...(same ? [button(same, pick(same))] : []), ...others, ...own,
      ...(nameless && !typed ? [button("A new category, to be named later", pick(null))] : []),
    );
  };
  $("prompt").textContent = prompt;
  Object.assign($("typed"), { value: "", oninput: list, placeholder: fresh ? "Type a name" : "Find a category" });
  $("chooser").firstElementChild.onsubmit = (event) => {
    event.preventDefault();
    if ($("typed").value.trim()) $("choices").firstElementChild?.click();
  };
  list();
  $("chooser").showModal();
}
$("cancel").onclick = () => $("chooser").close();

const categoryNames = () => state.categories.map((category) => category.name);

function chooseCategory(prompt, chosen) {
  choose({ prompt, names: categoryNames(), fresh: (name) => `New category: ${name}`, nameless: true }, chosen);
}

async function openSplit(name) {
  const { staying, leaving, size } = await ask("parts", { category: name }), odd = new Set(), dialog = $("splitter");
  const ids = (photos) => photos.map((photo) => photo.id).filter((id) => !odd.has(id));
  const part = (title, photos) => element("div", {}, element("h4", {}, title), element("div", { className: "grid small odd" }, ...photos.map((photo) => tile(photo, photos, odd))));
  const split = (to) => act("split", { names: [name], photos: ids(leaving), staying: ids(staying), to });
  dialog.replaceChildren(
    element("h3", {}, `Split ${name}`),
    element("p", { className: "quiet" }, "These are the clearest photos of its two parts. Tap any that do not fit. The others become labels. Update moves the photos that clearly belong with them, and the questions ask about the rest."),
    element("div", { className: "pair" }, part("Stay", staying), part(`Leave: ${leaving.length} of perhaps ${size}`, leaving)),
    element("div", { className: "row" },
      button("Split…", () => { dialog.close(); chooseCategory("What are the photos that leave?", split); }, { className: "primary" }),
      button("Cancel", () => dialog.close())),
  );
  dialog.showModal();
}

const standing = (photo) => (photo.labelled ? "labelled" : `${percent(photo.confidence)} sure`);

async function openPhoto(photos, place) {
  const photo = await ask(`details/${state.stamp}/${photos[place].id}`);
  const doing = (kind, more) => () => { $("viewer").close(); act(kind, { photos: [photo.id], seen: { [photo.id]: photo.category }, ...more }); };
  const notes = [
    photo.copy_of ? `A copy of ${photo.copy_of}` : photo.flag && `Marked as ${photo.flag}`,
    photo.missing && "The original has moved or changed. This is the run's smaller copy.",
  ];
  showInViewer(pictureOf(photo, { full: true }), photo.path, (step) => photos[place + step] && openPhoto(photos, place + step), [
    element("h3", {}, photo.category, " ", element("small", {}, standing(photo))),
    ...notes.filter(Boolean).map((note) => element("p", { className: "quiet" }, note)),
    element("div", { className: "row" },
      button("Confirm", doing("confirm"), { className: "primary" }),
      button("Move to…", () => chooseCategory("Move this photo to", (to) => doing("move", { to })())),
      button("Reject", doing("reject"))),
    ...(photo.alternatives.length ? [element("h4", {}, "Or move it to")] : []),
    element("div", { className: "row" }, ...photo.alternatives.map(({ name, chance }) => button(`${name} ${percent(chance)}`, doing("move", { to: name })))),
    ...(photo.nearest.length ? [element("h4", {}, "Nearest labelled photos")] : []),
    element("div", { className: "nearest" }, ...photo.nearest.map((near) =>
      element("div", {}, element("img", { src: pictureOf(near), alt: near.path, title: near.path }), element("small", {}, near.category)))),
  ]);
}
