// What the report and the review page share.
"use strict";
const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.min(99, Math.round(100 * share))}%`;

// A search ignores case, accents and punctuation.
const wordsOf = (text) => text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f'’]/g, "").split(/[\p{P}\s]+/u).filter(Boolean);

function matches(name, typed) {
  const words = wordsOf(typed), letters = wordsOf(name).join("");
  return words.length ? words.every((word) => letters.includes(word)) : name.includes(typed.trim());
}

// A line may break after the underscores, dots and slashes in a name, so that it need not break within a word.
function breakable(text) {
  const [first, ...rest] = text.split(/(?<=\S[_./])(?=\p{L})/u);
  if (!rest.length) return text;
  const span = document.createElement("span");
  span.append(first, ...rest.flatMap((piece) => [document.createElement("wbr"), piece]));
  return span;
}

// Strings among `children` become text, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.map((child) => (typeof child === "string" ? breakable(child) : child)));
  return made;
}

// The photo is at `place` among `count`, and `step(1)` and `step(-1)` show its neighbours. A `preview` stands in while
// it loads. The image is a new element, since an old one would show the last photo beside this one's buttons.
function showInViewer({ source, preview, path, place, count }, step, about) {
  const large = element("img", { id: "large", src: source, alt: path, onload: () => { large.style.backgroundImage = ""; } });
  const focused = $("about").contains(document.activeElement) && document.activeElement;
  if (preview) large.style.backgroundImage = `url("${preview}")`;
  $("large").replaceWith(large);
  $("path").replaceChildren(breakable(path));
  $("position").textContent = `${(place + 1).toLocaleString("en")} of ${count.toLocaleString("en")}`;
  $("about").replaceChildren(...about);
  Object.assign($("previous"), { onclick: () => step(-1), ariaDisabled: String(place === 0) });
  Object.assign($("next"), { onclick: () => step(1), ariaDisabled: String(place === count - 1) });
  if (!$("viewer").open) $("viewer").showModal();
  else if (focused) ($(focused.id) ?? $("close")).focus({ preventScroll: true });
  $("viewer").scrollTop = 0;
}

$("close").onclick = () => $("viewer").close();
$("viewer").onkeydown = (event) => { if (!event.altKey) $({ ArrowLeft: "previous", ArrowRight: "next" }[event.key])?.click(); };
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.onclick = (event) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect(), { clientX: x, clientY: y } = event;
    if (event.target === dialog && (x < left || x > right || y < top || y > bottom)) dialog.close();
  };
}
