// Zooming, panning and switching views. All timelines move together.

const NARROWEST = 50;
const timelines = [...document.querySelectorAll(".timeline")];
const viewButtons = [...document.querySelectorAll("[data-view]")];
const byId = (id) => document.getElementById(id);

function draw() {
  const main = document.querySelector("main");
  if (main.clientWidth < 240) return; // As in a frame that is still hidden.
  // An emptied chart would shorten the page for a moment, and make it scroll.
  main.style.minHeight = `${main.offsetHeight}px`;
  timelines.forEach((holder, number) => drawTimeline(holder, runs[number]));
  if (byId("reducers")) drawReducers(byId("reducers"), runs[0]);
  if (byId("workers")) drawWorkers(byId("workers"), runs[0]);
  main.style.minHeight = "";
  for (const button of viewButtons) button.setAttribute("aria-pressed", button.dataset.view === view.lanes);
  byId("zoom-out").disabled = byId("zoom-reset").disabled = view.to - view.from >= data.end;
}

let frame;

function redraw() {
  tip.hidden = true;
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(draw);
}

function show(from, length) {
  const span = Math.round(Math.min(Math.max(length, NARROWEST), data.end));
  view.from = Math.round(Math.min(Math.max(from, 0), data.end - span));
  view.to = view.from + span;
  redraw();
}

function zoom(factor, around = (view.from + view.to) / 2) {
  show(around - (around - view.from) * factor, (view.to - view.from) * factor);
}

function followDrag(holder, down) {
  const scale = timelineScale(holder.clientWidth);
  const xOf = (event) => Math.min(Math.max(placeIn(holder, event)[0], scale.left), scale.right);
  const [first, from, span] = [xOf(down), view.from, view.to - view.from];
  const brush = holder.appendChild(html("div", { class: "brush" }));
  onpointermove = (event) => {
    const moved = xOf(event) - first;
    if (down.shiftKey) show(from - (moved * span) / (scale.right - scale.left), span);
    else Object.assign(brush.style, { left: `${first + Math.min(moved, 0)}px`, width: `${Math.abs(moved)}px` });
  };
  onpointerup = onpointercancel = (event) => {
    onpointermove = onpointerup = onpointercancel = null;
    brush.remove();
    if (event.type !== "pointerup" || down.shiftKey || Math.abs(xOf(event) - first) < 5) return;
    const [start, end] = [first, xOf(event)].sort((a, b) => a - b).map(scale.time);
    show(start, end - start);
  };
}

for (const holder of timelines) {
  holder.onpointerdown = (event) => event.button === 0 && followDrag(holder, event);
  holder.ondblclick = () => show(0, data.end);
  // A plain wheel scrolls the page. A pinch on a touchpad arrives as a wheel with the control key.
  holder.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(Math.exp(event.deltaY / 300), timelineScale(holder.clientWidth).time(placeIn(holder, event)[0]));
  };
}

for (const button of viewButtons) {
  button.onclick = () => {
    view.lanes = button.dataset.view;
    redraw();
  };
}

byId("zoom-in").onclick = () => zoom(0.5);
byId("zoom-out").onclick = () => zoom(2);
byId("zoom-reset").onclick = () => show(0, data.end);
onresize = redraw;
drawLegend();
draw();
