// What the report and the review page share.
"use strict";
const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.min(99, Math.round(100 * share))}%`;

// Strings among `children` become text, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// `step(1)` and `step(-1)` show the photo's neighbours.
function showInViewer(source, path, step, about) {
  Object.assign($("large"), { src: source, alt: path });
  $("path").textContent = path;
  $("about").replaceChildren(...about);
  $("previous").onclick = () => step(-1);
  $("next").onclick = () => step(1);
  if (!$("viewer").open) $("viewer").showModal();
}

$("close").onclick = () => $("viewer").close();
$("viewer").onkeydown = (event) => { $({ ArrowLeft: "previous", ArrowRight: "next" }[event.key])?.click(); };
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.onclick = (event) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect(), { clientX: x, clientY: y } = event;
    if (event.target === dialog && (x < left || x > right || y < top || y > bottom)) dialog.close();
  };
}
