const { map, heats } = JSON.parse($("data").textContent);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const darkMode = matchMedia("(prefers-color-scheme: dark)");
const FONT = "11px system-ui, sans-serif", MOST_IN_LEGEND = 40, MOST_PIXELS = 16e6;

function filterCards() {
  const typed = $("search").value, kind = $("kind").value;
  const cards = [...document.querySelectorAll("article")];
  for (const card of cards) {
    card.hidden = !matches(card.dataset.names, typed) || (kind !== "" && card.dataset.kind !== kind);
  }
  $("nothing").hidden = cards.some((card) => !card.hidden);
}

// The controls are kept with each step of the history, so Back shows the view as it was.
const CONTROLS = ["search", "kind", "level", "picked"];

function show(view) {
  for (const id of CONTROLS) if (view) $(id).value = view[id];
  history.replaceState(Object.fromEntries(CONTROLS.map((id) => [id, $(id).value])), "");
  filterCards();
  for (const card of document.querySelectorAll("article")) card.classList.toggle("picked", card.id === `category-${$("picked").value}`);
  drawMap();
}

function pick(number, id) {
  const cleared = $(id).hidden ? { search: "", kind: "" } : {}, view = { ...history.state, picked: String(number), ...cleared };
  history.pushState(null, "", `#${id}`);
  show(view);
  $(id).focus({ preventScroll: true });
  $(id).scrollIntoView();
}

function enlarge(image) {
  const card = image.closest(".panel"), images = [...card.querySelectorAll("img")], note = image.closest("figure").textContent;
  const step = (by) => images[images.indexOf(image) + by] && enlarge(images[images.indexOf(image) + by]);
  const name = card.querySelector("h3")?.firstChild.textContent ?? "";
  showInViewer({ source: image.src, path: image.alt, place: images.indexOf(image), count: images.length }, step,
    [element("h3", {}, name), element("p", { className: "quiet" }, note)]);
}

// `describe(x, y)` gives the text for a place on the canvas, or nothing.
function addTip(canvas, describe) {
  canvas.onpointermove = canvas.onpointerdown = (event) => {
    const text = describe(event.offsetX, event.offsetY), tip = $("tip");
    tip.hidden = !text;
    tip.textContent = text || "";
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8))}px`;
    tip.style.top = `${event.clientY + 16}px`;
  };
  canvas.onpointerleave = () => { $("tip").hidden = true; };
}

// A phone draws nothing on a canvas of more than `MOST_PIXELS`.
function penFor(canvas, width, height) {
  const ratio = Math.min(devicePixelRatio, Math.sqrt(MOST_PIXELS / (width * height)));
  canvas.width = width * ratio;
  canvas.height = height * ratio;
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = FONT;
  pen.textBaseline = "middle";
  return pen;
}

const short = (name) => (name.length > 24 ? `${name.slice(0, 14)}…${name.slice(-9)}` : name);
const median = (values) => values.sort((a, b) => a - b)[values.length >> 1];

function nameClusters(pen, level, places, width) {
  const groups = level.names.map((name) => ({ name: short(name), members: [] })), taken = [];
  places.forEach((place, point) => groups[level.of[point]].members.push(place));
  Object.assign(pen, { textAlign: "center", lineWidth: 3, lineJoin: "round", strokeStyle: colour("panel"), fillStyle: colour("ink") });
  for (const { name, members } of groups.sort((a, b) => b.members.length - a.members.length)) {
    const half = pen.measureText(name).width / 2 + 3, [mx, my] = [0, 1].map((axis) => median(members.map((m) => m[axis])));
    const [cx, y] = members.reduce((a, b) => (Math.hypot(a[0] - mx, a[1] - my) < Math.hypot(b[0] - mx, b[1] - my) ? a : b));
    const x = Math.max(half, Math.min(cx, width - half));
    if (taken.some((other) => Math.abs(other.x - x) < other.half + half && Math.abs(other.y - y) < 14)) continue;
    taken.push({ x, y, half });
    pen.strokeText(name, x, y);
    pen.fillText(name, x, y);
  }
}

function legendEntry(text, className, background = "") {
  const swatch = element("i", { className });
  swatch.style.background = background;
  return element("span", {}, swatch, text);
}

function drawLegend(level, colours) {
  const kinds = new Set(map.categories.map((category) => category >= map.known)), picked = $("picked").selectedOptions[0];
  $("shapes").replaceChildren(
    ...(kinds.has(false) ? [legendEntry("in a known class", "round", level.byKind && colour("known"))] : []),
    ...(kinds.has(true) ? [legendEntry("in a new category", "pointed", level.byKind && colour("new"))] : []),
    ...(picked.value ? [element("span", {}, `Large and orange: ${picked.text}`)] : []),
  );
  const entries = level.byKind ? [] : level.names.length > MOST_IN_LEGEND ? [`Each of the ${level.names.length} colours is named where there is room. Point at any other.`]
    : level.names.map((name, group) => legendEntry(name, "", colours[group]));
  $("colours").replaceChildren(...entries);
}

function drawMap() {
  const canvas = $("points"), level = map.levels[$("level").selectedIndex];
  const width = canvas.clientWidth, height = canvas.clientHeight, pen = penFor(canvas, width, height);
  const places = map.points.map(([x, y]) => [14 + (x * (width - 28)) / 1000, 14 + (y * (height - 28)) / 1000]);
  const picked = $("picked").value, stands = (point) => String(map.categories[point]) === picked;
  const orange = colour("new"), colours = level.names.map((name, group) =>
    (level.byKind ? colour(name) : `hsl(${(202 + group * 137.5) % 360} 68% ${[48, 60, 40][group % 3] + (darkMode.matches ? 14 : 0)}%)`));
  const dot = (point) => {
    const [x, y] = places[point], radius = (width < 600 ? 2.4 : 3.6) * (stands(point) ? 1.6 : 1);
    Object.assign(pen, stands(point) ? { fillStyle: orange, globalAlpha: 1 } : { fillStyle: colours[level.of[point]], globalAlpha: picked ? 0.15 : 0.8 });
    pen.beginPath();
    if (map.categories[point] < map.known) pen.arc(x, y, radius, 0, 2 * Math.PI);
    else for (const [right, down] of [[0, -1.4], [1.3, 1], [-1.3, 1]]) pen.lineTo(x + right * radius, y + down * radius);
    pen.fill();
  };
  [...places.keys()].filter((point) => !stands(point)).forEach(dot);
  pen.globalAlpha = 1;
  if (!level.byKind) nameClusters(pen, level, places, width);
  drawLegend(level, colours);
  [...places.keys()].filter(stands).forEach(dot); // last, or a name could hide a tight category
  const pointAt = (x, y) => {
    const distances = places.map((place) => Math.hypot(place[0] - x, place[1] - y)), least = Math.min(...distances);
    return least < 14 ? distances.indexOf(least) : -1;
  };
  addTip(canvas, (x, y) => level.names[level.of[pointAt(x, y)]]);
  canvas.onclick = (event) => {
    const number = map.categories[pointAt(event.offsetX, event.offsetY)];
    if ($(`category-${number}`)) pick(number, `category-${number}`);
  };
}

function drawHeat(figure) {
  const { rows, columns, values, unit } = heats[figure.dataset.heat], canvas = figure.querySelector("canvas");
  const ruler = penFor(canvas, 1, 1), room = (names) => 8 + Math.max(...names.map((name) => ruler.measureText(short(name)).width));
  const left = room(rows), tall = rows.length > 30 ? 13 : 20;
  const wide = Math.max(11, Math.min(44, Math.floor((canvas.parentElement.clientWidth - left) / columns.length)));
  const top = room(columns), width = left + wide * columns.length, height = top + tall * rows.length;
  const pen = penFor(canvas, width, height);
  const opacity = (share) => 0.04 + 0.96 * Math.min(1, Math.max(0, share)) ** (unit === "photos" ? 0.6 : 1.3);
  const stops = [0, 0.25, 0.5, 0.75, 1].map((share) => `color-mix(in srgb, var(--known) ${100 * opacity(share)}%, transparent)`);
  figure.querySelector(".scale i").style.background = `linear-gradient(to right, ${stops})`;
  canvas.style.width = `${width}px`;
  rows.forEach((name, row) => {
    const y = top + row * tall, full = unit === "photos" ? Math.max(1, ...values[row]) : 1;
    Object.assign(pen, { globalAlpha: 1, fillStyle: colour("ink"), textAlign: "right" });
    pen.fillText(short(name), left - 6, y + tall / 2);
    pen.fillStyle = colour("known");
    values[row].forEach((value, column) => {
      pen.globalAlpha = opacity(value / full);
      pen.fillRect(left + column * wide, y, wide - 1, tall - 1);
    });
  });
  Object.assign(pen, { globalAlpha: 1, fillStyle: colour("ink"), textAlign: "left" });
  pen.rotate(-Math.PI / 2);
  columns.forEach((name, column) => pen.fillText(short(name), 5 - top, left + (column + 0.5) * wide));
  addTip(canvas, (x, y) => {
    const row = Math.floor((y - top) / tall), column = Math.floor((x - left) / wide), value = values[row]?.[column];
    return value === undefined ? "" : `${rows[row]}\n${columns[column]}\n${unit}: ${value}`;
  });
}

function drawAll() {
  drawMap();
  document.querySelectorAll(".heat").forEach(drawHeat);
}

for (const parent of document.querySelectorAll("h1, main :is(p, b, small, .name), article h3 > span")) {
  for (const node of [...parent.childNodes]) if (node instanceof Text) node.replaceWith(breakable(node.data));
}
for (const id of CONTROLS) $(id).oninput = () => show();
for (const link of document.querySelectorAll("[data-pick]")) {
  link.onclick = (event) => {
    event.preventDefault();
    pick(link.dataset.pick, link.hash.slice(1));
  };
}
for (const image of document.querySelectorAll("main img")) image.parentElement.onclick = () => enlarge(image);
onpopstate = onpageshow = () => show(history.state);
document.querySelector(".tree").open = innerWidth > 760;
onresize = darkMode.onchange = drawAll;
drawAll();
