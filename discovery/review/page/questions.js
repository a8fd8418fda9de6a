// The next best question.
const examples = (photos) => photos.map((photo) => element("img", { src: pictureOf(photo), alt: "" }));

function askOfPair({ categories }) {
  const names = categories.map(({ name }) => name);
  const side = ({ name, size, photos }) => element("div", {},
    element("h4", {}, `${name} · ${counted(size, "photo")}`),
    element("div", { className: "grid small" }, ...photos.map((photo, place) =>
      element("figure", { className: "tile" }, button(examples([photo])[0], () => openPhoto(photos, place), { ariaLabel: `Open ${photo.path}` })))));
  return {
    title: "Are these two the same?",
    body: element("div", { className: "pair" }, ...categories.map(side)),
    answers: [["Yes, merge them", () => act("rename", { names: [names[0]], to: names[1] })], ["No, keep them apart", () => act("apart", { names })]],
    skip: () => act("skip", { names }),
  };
}

function askOfPhotos({ kind, photos, categories }) {
  const odd = new Set(), ids = photos.map(({ id }) => id), skip = () => act("skip", { photos: ids }), group = kind === "group";
  const put = (to) => {
    const fitting = ids.filter((id) => !odd.has(id));
    return fitting.length ? act("move", { photos: fitting, odd: [...odd], to }) : skip();
  };
  return {
    title: group ? "Is this group one kind?" : "What is this photo?",
    hint: group ? `They are in ${photos[0].category} now. Tap any that is of another kind than most. Then say what the rest are.`
      : `It is in ${photos[0].category} now.`,
    body: element("div", { className: "grid odd" }, ...photos.map((photo) => tile(photo, photos, odd))),
    answers: [
      ...categories.map(({ name, photos: typical }) => [name, () => put(name), element("span", {}, ...examples(typical))]),
      ["Something else…", () => chooseCategory(group ? "These photos are" : "This photo is", put)],
      ...(group ? [["They are too mixed to say", skip]] : []),
    ],
    skip,
  };
}

async function loadQuestion() {
  const queue = await ask("questions");
  return () => {
    shown = { ids: [], photos: [] };
    if (!queue.length) return $("content").replaceChildren(element("p", {}, "No question is left."));
    const { title, hint, body, answers, skip } = (queue[0].kind === "same" ? askOfPair : askOfPhotos)(queue[0]);
    const buttons = answers.map(([text, onclick, pictures], place) =>
      element("button", { onclick, id: `key-${place + 1}` }, element("small", {}, `${place + 1} `), element("b", {}, text), pictures ?? ""));
    $("content").replaceChildren(element("div", { className: "panel", id: "question" },
      element("h3", {}, title), element("p", { className: "quiet" }, hint || ""), body,
      element("div", { className: "answers" }, ...buttons.filter((_, place) => answers[place][2])),
      element("div", { className: "row" }, ...buttons.filter((_, place) => !answers[place][2]), button("Skip", skip, { id: "key-s" }))));
  };
}
