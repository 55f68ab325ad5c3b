// One run's lanes on the shared time axis, with each reducer's load beside its bar.

const TALLEST_SECTION = 620;
const LABEL_HEIGHT = 11;

const fullestLoad = largest(
  runs.flatMap((run) => run.reducer.flatMap(({ lanes, mean }) => lanes.map((lane) => lane.load / mean || 0))),
  1.5,
);

const inView = (task) => task.end >= view.from && task.start <= view.to;

function timelineScale(width) {
  const narrow = width < 560;
  const hasLoads = view.lanes === "reducer" && runs.some((run) => run.reducer.some((section) => section.mean));
  return timeScale(narrow ? 100 : 116, width - (!hasLoads ? 16 : narrow ? 56 : 170));
}

// Gives each lane its place. Where lanes are many, those with nothing in view make room for the rest.
function layOut(run, width) {
  const usual = runs.length > 1 ? 14 : 22;
  const zoomed = view.to - view.from < data.end;
  const rows = [];
  const headings = [];
  let top = 0;
  for (const section of run[view.lanes]) {
    const crowded = zoomed && section.lanes.length * LABEL_HEIGHT > TALLEST_SECTION;
    const lanes = crowded ? section.lanes.filter((lane) => lane.tasks.some(inView)) : section.lanes;
    const lines = linesOf(section.title, timelineScale(width).right);
    if (lines.length) headings.push({ section, lines, top });
    top += lines.length ? 10 + 16 * lines.length : 6;
    const shared = lanes.filter((lane) => lane.load === undefined).length;
    const heightAmong = (count) => Math.min(usual, TALLEST_SECTION / count);
    for (const lane of lanes) {
      const fair = heightAmong(lane.load === undefined ? shared * 2 : lanes.length - shared);
      const standsOut = lane.blamed || lane.fullest || lane.tasks.includes(view.chosen);
      const height = standsOut ? usual : fair;
      const callout = lane.blamed ? linesOf(run.label, width - 20) : [];
      rows.push({ lane, section, top, height, callout, standsOut });
      top += height + (lane.blamed ? 4 + 16 * callout.length : 0);
    }
  }
  return { rows, headings, bottom: top + 4 };
}

function drawTasks({ lane, top, height }, scale, phases, marks) {
  const margin = height > 6 ? height * 0.12 : 0;
  const each = (height - 2 * margin) / lane.tracks.length;
  const thick = Math.max(each - (lane.tracks.length > 1 && each > 4 ? 1 : 0), 1);
  lane.tracks.forEach((track, number) => {
    const y = top + margin + number * each;
    for (const task of track.filter(inView)) {
      const [left, right] = [scale.x(task.start), scale.x(task.end)];
      if (right - left < 3) phases.add(task.main, box(left, y, Math.max(right - left, 1), thick));
      else {
        for (const { name, start, end } of task.phases) {
          const width = Math.min(scale.x(end), right - 0.7) - scale.x(start);
          if (width > 0.05) phases.add(name, box(scale.x(start), y, width, thick));
        }
      }
      if (task.state !== "succeeded") {
        marks.add(task.state === "cancelled" ? "cancelled" : "failed", box(left, y, Math.max(right - left, 2), thick));
      }
      if (task === view.chosen) marks.add("chosen", box(left - 1, y - 1, right - left + 2, thick + 2));
      if (height < 6) continue;
      const middle = y + thick / 2;
      if (task.start >= view.from && task.takenFrom !== null) marks.add("takeover", MARKS.takeover(left, middle));
      if (task.start >= view.from && task.attempt > 1) marks.add("retry", MARKS.retry(left, middle));
      for (const time of task.spills) {
        if (time >= view.from && time <= view.to) marks.add("spilled", MARKS.spilled(scale.x(time), y + 2));
      }
    }
  });
}

const MARKS = {
  takeover: (x, y) => `M${x} ${y - 4}l6 4l-6 4z`,
  retry: (x, y) => `M${x - 4} ${y}l4 -4l4 4l-4 4z`,
  spilled: (x, y) => `M${x - 3} ${y - 3}h6l-3 5z`,
  failed: (x, y) => box(x - 4, y - 4, 9, 8),
  cancelled: (x, y) => box(x - 4, y - 4, 9, 8),
};

function drawLoad(svg, { lane, section, top, height }, left, width, marks) {
  const roomy = width > 100;
  const unit = (width - (roomy ? 44 : 4)) / fullestLoad;
  const ratio = lane.load / section.mean;
  // Much thinner than a task, so that it is not taken for one.
  const thick = Math.max(Math.min(height / 2, 4), 0.5);
  const outline = box(left, top + (height - thick) / 2, ratio * unit, thick);
  marks.add(lane.blamed || lane.fullest ? "bar blamed" : "bar", outline);
  marks.add("mean", `M${left + unit} ${top}v${height}`);
  if (roomy && height >= LABEL_HEIGHT) {
    const digits = ratio < 1.495 ? 2 : ratio < 20 ? 1 : 0;
    const place = { x: left + Math.max(ratio, 1) * unit + 6, y: top + height / 2 + 4 };
    shape(svg, "text", { class: lane.blamed || lane.fullest ? "blamed" : "", ...place }, `${ratio.toFixed(digits)}×`);
  }
}

function drawCallout(svg, run, { top, height, callout }, scale, width) {
  if (callout.length > 1) {
    writeLines(svg, [`↑ ${callout[0]}`, ...callout.slice(1)], { class: "blamed callout", x: 4, y: top + height + 13 });
    return;
  }
  const text = shape(svg, "text", { class: "blamed callout", y: top + height + 13 }, `↑ ${run.label}`);
  const length = text.getComputedTextLength();
  const [start, end] = [scale.x(run.culprit.start), scale.x(run.culprit.end)];
  const leftwards = start + length > width - 4 && end > length + 4;
  if (leftwards) text.textContent = `${run.label} ↑`;
  text.setAttribute("x", Math.max(Math.min(leftwards ? end - length : start, width - length - 4), 4));
}

function taskAt(rows, scale, x, y) {
  const slack = 3 * (scale.time(1) - scale.time(0));
  const time = scale.time(x);
  let best;
  let nearest = Infinity;
  for (const { lane, top, height } of rows) {
    if (y < top - 2 || y > top + height + 2) continue;
    lane.tracks.forEach((track, number) => {
      const rise = Math.abs(y - top - ((number + 0.5) * height) / lane.tracks.length);
      for (const task of track) {
        const gap = Math.max(task.start - time, time - task.end, 0) / slack;
        if (gap <= 1 && rise + 3 * gap < nearest) [best, nearest] = [task, rise + 3 * gap];
      }
    });
  }
  return best;
}

function drawTimeline(holder, run) {
  holder.hidden = !run.tasks.length;
  if (holder.hidden) return;
  const width = holder.clientWidth;
  const scale = timelineScale(width);
  const { rows, headings, bottom } = layOut(run, width);
  holder.replaceChildren();
  const svg = shape(holder, "svg", { width, height: bottom + 22, role: "img", "aria-label": "Timeline" });
  const blamed = rows.find((row) => row.lane.blamed);
  if (blamed) {
    const height = blamed.height + 3 + 16 * blamed.callout.length;
    shape(svg, "rect", { class: "wash", y: blamed.top, width, height, rx: 4 });
  }
  drawAxis(svg, scale, rows[0]?.top ?? 0, bottom);
  const loads = scale.right + 16;
  for (const { section, lines, top } of headings) {
    writeLines(svg, lines, { class: "heading", y: top + 17 });
    const y = top + 1 + 16 * lines.length;
    if (section.mean) shape(svg, "text", { x: loads, y }, width < 560 ? "load" : "load over the mean");
  }
  const tall = rows.filter((row) => row.standsOut);
  const [phases, marks] = [new Paths(), new Paths()];
  let labelled = -Infinity;
  for (const row of rows) {
    const { lane, top, height } = row;
    const y = top + height / 2 + 4;
    const crowded = y - labelled < 24 || tall.some((other) => Math.abs(top - other.top) < 14);
    if (height >= LABEL_HEIGHT || !crowded) {
      const marked = lane.blamed || lane.fullest ? " blamed" : "";
      shape(svg, "text", { class: `lane${marked}`, x: scale.left - 8, y }, lane.label);
      labelled = y;
    }
    drawTasks(row, scale, phases, marks);
    const finished = lane.tasks.some((task) => task.state === "succeeded");
    if (lane.load !== undefined && row.section.mean && finished) drawLoad(svg, row, loads, width - loads, marks);
  }
  for (const [name, d] of phases) shape(svg, "path", { class: "phase", fill: colourOf(name), d });
  for (const name of ["bar", "bar blamed", "mean", ...Object.keys(MARKS).reverse(), "chosen"]) {
    if (marks.has(name)) shape(svg, "path", { class: name, d: marks.get(name) });
  }
  if (run.end >= view.from && run.end < view.to) {
    shape(svg, "path", { class: "finish", d: `M${scale.x(run.end)} ${rows[0]?.top ?? 0}V${bottom}` });
  }
  if (blamed) drawCallout(svg, run, blamed, scale, width);
  explainOnHover(svg, (x, y) => {
    const task = x >= scale.left - 3 && x <= scale.right + 3 && taskAt(rows, scale, x, y);
    const row = rows.find(({ top, height }) => y >= top && y < top + height);
    return task ? describeTask(task) : x > loads && row?.lane.load !== undefined && describeReducer(row.lane);
  });
}

function drawLegend() {
  const tasks = runs.flatMap((run) => run.tasks);
  const seen = new Set(tasks.flatMap((task) => task.phases.map((phase) => phase.name)));
  const entry = (name, attributes) => {
    const item = document.getElementById("legend").appendChild(html("span"));
    shape(shape(item, "svg", { width: 12, height: 12 }), "path", attributes);
    item.append(name);
  };
  for (const name of new Set([...Object.keys(data.colours).filter((known) => seen.has(known)), ...seen])) {
    entry(name, { d: box(0, 1, 11, 10), fill: colourOf(name) });
  }
  const marked = {
    takeover: (task) => task.takenFrom !== null,
    retry: (task) => task.attempt > 1,
    spilled: (task) => task.spills.length,
    failed: (task) => !["succeeded", "cancelled"].includes(task.state),
    cancelled: (task) => task.state === "cancelled",
  };
  for (const [name, applies] of Object.entries(marked)) {
    if (tasks.some(applies)) entry(name, { class: name, d: MARKS[name](5, 6) });
  }
  if (runs.some((run) => run.end < data.end)) entry("end of the run", { class: "finish", d: "M6 0V12" });
}
