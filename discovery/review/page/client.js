// Talking to the server. `state` is its last overview.
const token = new URLSearchParams(location.search).get("token");
let state = null, saidTimer = 0, acted = false;

const address = (path, query = {}) => `/${path}?${new URLSearchParams({ ...query, token })}`;
const pictureOf = (photo, query) => address(`picture/${state.stamp}/${photo.id}`, query);
const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

function say(text, failed = false) {
  Object.assign($("said"), { textContent: text, hidden: false, className: failed ? "failed" : "" });
  clearTimeout(saidTimer);
  saidTimer = setTimeout(() => { $("said").hidden = true; }, failed ? 12000 : 4000);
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

// The page changes only once the server has the action on disk. `then` may pick the view to show.
async function act(kind, details, then = () => {}) {
  if (document.body.ariaBusy === "true") return; // or a key could answer what has not been seen yet
  document.body.ariaBusy = "true";
  acted = true;
  try {
    const done = await ask("action", {}, { kind, stamp: state.stamp, ...details });
    selection.clear();
    then(done);
    await refresh();
    say(done.said);
  } catch (error) {
    say(error.message, true);
    await refresh().catch(() => {});
  } finally {
    document.body.ariaBusy = "false";
  }
}

// After an action, the second half of a double click would land on something that has not been seen yet.
for (const type of ["click", "dblclick"]) {
  addEventListener(type, (event) => {
    if (event.detail < 2) acted = false;
    else if (acted && event.target.id !== "undo") event.stopPropagation();
  }, true);
}

onunhandledrejection = (event) => {
  event.preventDefault();
  say(event.reason.message, true);
};
