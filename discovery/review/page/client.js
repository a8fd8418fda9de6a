// Talking to the server. `state` is its last overview.
const token = new URLSearchParams(location.search).get("token");
let state = null, saidTimer = 0, acted = false;

const address = (path, query = {}) => `/${path}?${new URLSearchParams({ ...query, token })}`;
const pictureOf = (photo, query) => address(`picture/${state.pictures}/${photo.id}`, query);
const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const idsOf = (photos) => photos.map(({ id }) => id);
const categoryNames = () => state.categories.map(({ name }) => name);
const sameAnswer = (photo, other) => photo.category === other.category && photo.source === other.source;

// A popover lies above any dialog that was opened before it.
function say(text, failed = false) {
  Object.assign($("said"), { textContent: text, className: failed ? "failed" : "" });
  $("said").togglePopover(false);
  $("said").togglePopover(true);
  clearTimeout(saidTimer);
  saidTimer = setTimeout(() => $("said").togglePopover(false), failed ? 12000 : 4000);
}

async function ask(path, query, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(address(path, query), options).catch(() => {
    throw new Error("The server does not answer. Start `taxoscope review` again, and open the address that it prints.");
  });
  if (response.ok) return response.json();
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Error(isJson ? (await response.json()).detail : await response.text());
}

const detailsOf = (id) => ask(`details/${state.pictures}/${id}`);

// Returns those of `photos` that nobody has corrected since they were fetched.
async function uncorrected(photos) {
  const now = await Promise.all(idsOf(photos).map(detailsOf));
  return photos.filter((photo, place) => sameAnswer(photo, now[place]));
}

// `stamp` is that of the overview from which the action's subject was drawn, so the server can refuse a stale one.
// The page changes only once the action is on disk. `saved` runs before that, and may pick what is shown next.
async function act(stamp, kind, details, saved = () => {}) {
  if (document.body.ariaBusy === "true") return; // A key could otherwise answer what has not been seen yet.
  document.body.ariaBusy = "true";
  acted = true;
  try {
    const done = await ask("action", {}, { kind, stamp, ...details });
    saved(done);
    await refresh();
    say(done.said);
  } catch (error) {
    await refresh().catch(() => {});
    say(error.message, true);
  } finally {
    document.body.ariaBusy = "false";
  }
}

// After an action, the second half of a double click would land on something that has not been seen yet.
for (const type of ["click", "dblclick"]) {
  addEventListener(type, (event) => {
    if (event.detail < 2) acted = false;
    else if (acted && !event.target.closest("#undo, #redo")) event.stopPropagation();
  }, true);
}

onunhandledrejection = (event) => {
  event.preventDefault();
  say(event.reason.message, true);
};
