// Elements, the time axis and the tooltip. Text only ever goes in as textContent.

function fill(node, attributes, text) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  return node;
}

const html = (name, attributes = {}, text) => fill(document.createElement(name), attributes, text);

function shape(parent, name, attributes = {}, text) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  return parent.appendChild(fill(node, attributes, text));
}

// The text in lines that fit the width. Letters are taken to be 7 pixels wide.
function linesOf(text, width) {
  const most = Math.max(Math.floor(width / 7), 10);
  return text.match(new RegExp(`\\S.{0,${most - 1}}(?=\\s|$)|\\S{1,${most}}`, "gu")) ?? [];
}

function writeLines(svg, lines, attributes) {
  lines.forEach((line, number) => shape(svg, "text", { ...attributes, y: attributes.y + 16 * number }, line));
}

function box(x, y, width, height) {
  return `M${x.toFixed(1)} ${y.toFixed(2)}h${width.toFixed(1)}v${height.toFixed(2)}h${(-width).toFixed(1)}z`;
}

// Collects outlines by name, so that ten thousand bars become a few elements.
class Paths extends Map {
  add(name, outline) {
    this.set(name, (this.get(name) ?? "") + outline);
  }
}

const colourOf = (phase) => (Object.hasOwn(data.colours, phase) ? data.colours[phase] : data.otherColour);

function timeScale(left, right) {
  const ticksPerPixel = (view.to - view.from) / (right - left);
  return {
    left,
    right,
    x: (time) => Math.min(Math.max(left + (time - view.from) / ticksPerPixel, left), right),
    time: (x) => view.from + (x - left) * ticksPerPixel,
  };
}

function drawAxis(svg, scale, top, bottom) {
  const [from, to] = [view.from * data.tick, view.to * data.tick];
  const least = (to - from) / Math.max((scale.right - scale.left) / 64, 2);
  const power = 10 ** Math.floor(Math.log10(least));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  for (let tick = Math.ceil(from / gap); tick * gap <= to; tick++) {
    const x = scale.x((tick * gap) / data.tick);
    shape(svg, "path", { class: "grid", d: `M${x} ${top}V${bottom + 4}` });
    shape(svg, "text", { class: "tick", x, y: bottom + 17 }, `${Number((tick * gap).toPrecision(9))} s`);
  }
}

const tip = document.getElementById("tip");
let scrolledTo;

// The keyboard scrolls to a task and then explains it, and that scroll is reported only afterwards.
onscroll = () => (tip.hidden ||= scrollY !== scrolledTo);

function showTip({ clientX, clientY }, [title, ...rows]) {
  const list = html("dl");
  for (const [name, value] of rows) list.append(html("dt", {}, name), html("dd", {}, value));
  tip.replaceChildren(html("b", {}, title), list);
  tip.hidden = false;
  scrolledTo = scrollY;
  const fitsBelow = clientY + tip.offsetHeight + 24 < innerHeight;
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(Math.min(clientX + 14, room), 8)}px`;
  tip.style.top = `${Math.max(clientY + (fitsBelow ? 16 : -tip.offsetHeight - 12), 8)}px`;
}

function placeIn(node, event) {
  const { left, top } = node.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

// `describe(x, y)` gives the tooltip's title and rows, or nothing.
function explainOnHover(svg, describe) {
  svg.onpointermove = svg.onclick = (event) => {
    const lines = !event.buttons && describe(...placeIn(svg, event));
    if (lines) showTip(event, lines);
    else tip.hidden = true;
  };
  svg.onmouseleave = () => (tip.hidden = true);
}

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const within = (value, count) => Math.min(Math.max(value, 0), count - 1);

// The same for the keyboard: the arrow keys move over a grid, and `pointOf(column, row)` gives its x and y.
function explainOnKeys(svg, describe, columns, rows, pointOf) {
  let [column, row] = [0, 0];
  const cursor = shape(svg, "circle", { class: "cursor", r: 4 });
  const explain = () => {
    const [x, y] = pointOf(column, row);
    const { left, top } = svg.getBoundingClientRect();
    fill(cursor, { cx: x, cy: y });
    showTip({ clientX: left + x, clientY: top + y }, describe(x, y));
  };
  fill(svg, { tabindex: 0, role: "application" });
  svg.onfocus = () => svg.matches(":focus-visible") && requestAnimationFrame(explain);
  svg.onblur = () => (tip.hidden = true);
  svg.onkeydown = (event) => {
    const [across, down] = ARROWS[event.key] ?? { Home: [-columns, 0], End: [columns, 0] }[event.key] ?? [];
    if (across === undefined || event.altKey) return;
    event.preventDefault();
    [column, row] = [within(column + across, columns), within(row + down, rows)];
    explain();
  };
}
