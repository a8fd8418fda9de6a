// The next best question. `posed` is the last one shown and not yet answered, with the photos that are crossed out.
let posed = null;

const subjectOf = ({ photos, categories }) => JSON.stringify((photos ? idsOf(photos) : categories.map(({ name }) => name)).sort());
const tilesOf = (photos, odd) => photos.map((photo) => tile(photo, idsOf(photos), odd));

function askOfPair({ categories, name: suggested }, answer) {
  const names = categories.map(({ name }) => name);
  const side = ({ name, size, photos }) => element("div", {},
    element("p", {}, element("b", {}, name), ` · ${counted(size, "photo")}`), element("div", { className: "grid small" }, ...tilesOf(photos)));
  return {
    title: "Are these two the same?",
    hint: suggested && `Both look like ${suggested}.`,
    body: element("div", { className: "pair" }, ...categories.map(side)),
    answers: [["Yes, merge them", () => answer("rename", { names: [names[0]], to: names[1] })], ["No, keep them apart", () => answer("apart", { names })]],
    skip: () => answer("skip", { names }),
  };
}

function askOfPhotos({ kind, photos, categories }, answer, odd) {
  const ids = idsOf(photos), skip = () => answer("skip", { photos: ids }), group = kind === "group";
  const fitting = () => ids.filter((id) => !odd.has(id));
  const put = (to) => answer("move", { photos: fitting(), odd: ids.filter((id) => odd.has(id)), to });
  const ifAnyFits = (then) => () => (fitting().length ? then() : say("Every photo is crossed out. Tap those that your answer is for, or skip.", true));
  const examples = (typical) => element("span", { className: "examples" }, ...typical.map((photo) => element("img", { src: pictureOf(photo), alt: "" })));
  return {
    title: group ? "Is this group one kind?" : "What is this photo?",
    hint: group ? `The model has them in ${photos[0].category}. Tap any that is of another kind than most. Then say what the rest are.`
      : `The model has it in ${photos[0].category}.`,
    body: element("div", { className: group ? "grid odd" : "grid single" }, ...tilesOf(photos, group ? odd : null)),
    answers: [
      ...categories.map(({ name, photos: typical }) => [name, ifAnyFits(() => put(name)), examples(typical)]),
      ["Something else…", ifAnyFits(() => chooseCategory(group ? "These photos are" : "This photo is", put))],
      ...(group ? [["They are too mixed to say", skip]] : []),
    ],
    skip,
  };
}

// A question that someone has begun to answer stays, without the photos and categories that have changed since.
async function begunQuestion(queue) {
  if (!posed || !(posed.odd.size || document.querySelector("dialog[open]"))) return null;
  const { question, odd } = posed, same = queue.find((other) => subjectOf(other) === subjectOf(question));
  if (same || !question.photos) return same;
  const photos = await uncorrected(question.photos), names = categoryNames();
  return photos.some(({ id }) => !odd.has(id)) ? { ...question, photos, categories: question.categories.filter(({ name }) => names.includes(name)) } : null;
}

async function loadQuestion() {
  const { stamp } = state, queue = await ask("questions"), begun = await begunQuestion(queue), question = begun ?? queue[0];
  return () => {
    shown = NO_GRID;
    posed = question && { question, odd: (begun && posed?.odd) || new Set() };
    if (!question) return $("content").replaceChildren(element("p", {}, "No question is left."));
    const answer = (kind, details) => act(stamp, kind, details, () => { posed = null; });
    const { title, hint, body, answers, skip } = (question.kind === "same" ? askOfPair : askOfPhotos)(question, answer, posed.odd);
    const buttons = answers.map(([text, onclick, pictures], place) =>
      element("button", { onclick, id: `key-${place + 1}` }, keyHint(place + 1), element("b", {}, text), pictures ?? ""));
    $("content").replaceChildren(element("div", { className: "panel", id: "question" },
      element("h3", { tabIndex: -1 }, title), element("p", { className: "quiet" }, hint || ""), body,
      element("div", { className: "answers" }, ...buttons.filter((_, place) => answers[place][2])),
      element("div", { className: "row" }, ...buttons.filter((_, place) => !answers[place][2]), button("Skip", skip, { id: "key-s" }))));
    if (!begun) document.querySelector("main").scrollTop = 0;
  };
}
