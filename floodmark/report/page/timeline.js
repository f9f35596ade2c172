const FARTHEST_LEVEL = 2n; // times the curve's height: a line that is higher still would flatten the curve
const PEAK_REACH = 8; // pixels within which the pointer takes the peak

/** The step at which `sizes` is highest, from `first` and before `end`. */
function highestOf(sizes, first, end) {
  let highest = first;
  for (let step = first + 1; step < end; step++) if (sizes[step] > sizes[highest]) highest = step;
  return highest;
}

/** The steps of `count` columns. Where ops outnumber them, each stands for its highest, so that no spike is lost. */
function columnsOf(sizes, from, span, count) {
  const edge = (index) => from + Math.floor((index * span) / count);
  return Array.from({ length: count }, (_, index) => highestOf(sizes, edge(index), edge(index + 1)));
}

/** One device's memory over the step, stacked by category. */
class Timeline {
  leftOut = new Set();

  constructor(section, view) {
    Object.assign(this, { section, view });
    view.on(["device"], () => this.restack());
    view.on(["device", "module"], () => this.followModule());
    view.on(["device", "from", "to", "module"], () => this.draw());
    view.on(["device", "step", "module"], () => this.drawLegend());
    this.plot = new Plot(view, "Memory over the step; the chosen op", (x) => this.find(x));
    this.flag = element("button", { id: "peak", title: "Go to the peak (P)" });
    this.flag.addEventListener("click", () => view.choose(view.device.peak_step));
    this.legend = element("div", { class: "legend" });
    const { area, axis } = this.plot;
    const flags = element("div", { class: "flags" }, this.flag);
    section.append(element("figure", {}, flags, area, axis, new Lanes(view).box), this.legend);
    whenRepaintIsDue(area, () => this.draw());
  }

  restack() {
    const { device, stage } = this.view;
    this.section.querySelector("h2").textContent = `Memory ${device.where} over the step`;
    this.series = device.series.filter(([category]) => !this.leftOut.has(category));
    this.isWhole = this.series.length === device.series.length;
    this.totals = this.isWhole ? device.totals : totalsOf(this.series, stage.length);
  }

  followModule() {
    const { device, stage, module } = this.view;
    this.outline = undefined;
    if (!module || stage.peak_only) return;
    const inside = within(stage, module);
    const tensors = device.tensors.filter((tensor) => inside[tensor.module] && !this.leftOut.has(tensor.category));
    this.outline = { name: fullName(stage, module), totals: curveOf(tensors, stage.length) };
  }

  toggle(category) {
    if (!this.leftOut.delete(category)) this.leftOut.add(category);
    this.restack();
    this.followModule();
    this.draw();
    this.drawLegend();
    this.legend.querySelector(`[value=${category}]`).focus({ preventScroll: true });
  }

  /** The earlier model's step is stretched to the same width. This is its highest total under those ops. */
  earlierDuring(first, end) {
    const { totals } = this.view.device.earlier;
    const scale = totals.length / this.view.stage.length;
    return totals[highestOf(totals, Math.floor(first * scale), Math.min(Math.ceil(end * scale), totals.length))];
  }

  /** A total for each of `count` columns, which follow the earlier model's own ops. */
  earlierCurve(count) {
    const { from, span, device } = this.view;
    if (!device.earlier || !this.isWhole) return [];
    const edge = (index) => from + (index * span) / count;
    return Array.from({ length: count }, (_, index) => this.earlierDuring(edge(index), edge(index + 1)));
  }

  draw() {
    const { from, span, device } = this.view;
    const pixels = Math.max(1, this.plot.area.clientWidth);
    this.columns = columnsOf(this.totals, from, span, Math.min(span, pixels));
    const earlier = this.earlierCurve(pixels);
    const highest = [...this.columns.map((step) => this.totals[step]), ...earlier].reduce(larger);
    const levels = [
      { kind: "needed", size: device.required_bytes },
      { kind: "capacity", size: device.capacity_bytes },
    ].filter(({ size }) => size !== undefined && this.isWhole);
    const near = levels.filter(({ size }) => size <= FARTHEST_LEVEL * highest);
    // Where the two lines are close, which one is higher is the verdict: both show, or neither.
    const onScale = levels.filter(({ size }) => near.some((other) => 2n * size <= 3n * other.size));
    this.top = (onScale.map(({ size }) => size).reduce(larger, highest) * 112n) / 100n + 1n;
    const beyond = levels.filter((level) => !onScale.includes(level));
    this.plot.marks.replaceChildren(...this.ticks(), ...this.levelLines(onScale, beyond), ...this.stem());
    const paint = painter(this.plot.canvas);
    this.drawStack(paint);
    this.drawLine(paint, earlier, "earlier");
    if (this.outline) {
      const { totals } = this.outline;
      this.drawLine(
        paint,
        columnsOf(totals, from, span, this.columns.length).map((step) => totals[step]),
        "ink",
      );
    }
    this.placeFlag();
  }

  drawStack({ context, width, height, color }) {
    const x = (index) => Math.round((index * width) / this.columns.length);
    const y = (size) => Math.round((1 - ratio(size, this.top)) * height);
    const floors = this.columns.map(() => 0n);
    for (const [category, sizes] of this.series) {
      context.fillStyle = color(category);
      this.columns.forEach((step, index) => {
        const [low, high] = [y(floors[index]), y((floors[index] += sizes[step]))];
        context.fillRect(x(index), high, x(index + 1) - x(index), low - high);
      });
    }
  }

  drawLine({ context, width, height, scale, color }, sizes, ink) {
    context.beginPath();
    sizes.forEach((size, index) => {
      const y = (1 - ratio(size, this.top)) * height;
      for (const edge of [index, index + 1]) context.lineTo((edge * width) / sizes.length, y);
    });
    for (const [name, thickness] of [
      ["paper", 3.5],
      [ink, 2],
    ]) {
      Object.assign(context, { strokeStyle: color(name), lineWidth: thickness * scale, lineJoin: "round" });
      context.stroke();
    }
  }

  line(className, size, label) {
    const line = element("div", { class: className }, element("span", {}, label));
    return styled(line, { bottom: percent(ratio(size, this.top)) });
  }

  /** At multiples of a power of two, which are round in binary units. */
  ticks() {
    const spacing = 1n << BigInt((this.top / 7n).toString(2).length);
    const lines = [];
    for (let size = 0n; size <= this.top; size += spacing) {
      lines.push(this.line("tick", size, formatBytes(size).replace(".0 ", " ")));
    }
    return lines;
  }

  levelLines(onScale, beyond) {
    const label = ({ kind, size }) => `${kind} ${formatBytes(size)}`;
    const lines = onScale.map((level) => this.line(`level ${level.kind}`, level.size, label(level)));
    const side = this.view.across(this.view.device.peak_step) > 0.5 ? "beyond left" : "beyond"; // away from the peak
    if (beyond.length) lines.push(element("div", { class: side }, `\u2191 ${beyond.map(label).join(", ")}`));
    return lines;
  }

  /** From the flag down to the peak, which may be one pixel wide. */
  stem() {
    const step = this.view.device.peak_step;
    const across = this.view.across(step + 0.5);
    const place = { left: percent(across), bottom: percent(ratio(this.totals[step], this.top)) };
    return across > 0 && across < 1 ? [styled(element("div", { class: "stem" }), place)] : [];
  }

  placeFlag() {
    const { peak_step: step, peak_bytes: size } = this.view.device;
    const [across, room] = [this.view.across(step + 0.5), this.plot.area.clientWidth];
    this.flag.textContent = `${across < 0 ? "\u2190 " : ""}Peak ${formatBytes(size)}${across > 1 ? " \u2192" : ""}`;
    this.flag.style.left = `${clamp(across * room - this.flag.offsetWidth / 2, 0, room - this.flag.offsetWidth)}px`;
  }

  /** The categories during the chosen op. A click leaves one out, so that the others fill the chart. */
  drawLegend() {
    const { device, stage, step } = this.view;
    const listed = device.series.filter(([, sizes]) => sizes[step] || !stage.peak_only);
    const entries = listed.map(([category, sizes]) => {
      const entry = legendEntry(category, spaced(category), sizes[step]);
      if (stage.peak_only) return entry;
      const state = { value: category, "aria-pressed": !this.leftOut.has(category), title: "Show or hide it" };
      const button = element("button", state, entry);
      button.addEventListener("click", () => this.toggle(category));
      return button;
    });
    const curve = (ink, label, size) => {
      const entry = legendEntry(ink, label, size);
      entry.classList.add("curve-key");
      entries.push(entry);
    };
    const { earlier } = device;
    if (earlier && this.isWhole) curve("earlier", `before (${earlier.name}), peak`, earlier.totals.reduce(larger));
    if (this.outline) curve("ink", this.outline.name, this.outline.totals[step]);
    this.legend.replaceChildren(...entries);
  }

  find(x) {
    const { device, stage, span } = this.view;
    const width = this.plot.area.clientWidth;
    const peak = this.view.across(device.peak_step + 0.5);
    // Where ops are wide enough to be hit, the peak's neighbours must be too.
    const takesPeak = width / span < PEAK_REACH && peak > 0 && peak < 1 && Math.abs(peak * width - x) <= PEAK_REACH;
    const column = Math.min(Math.floor((x / width) * this.columns.length), this.columns.length - 1);
    const step = takesPeak ? device.peak_step : this.columns[column];
    const parts = device.series.filter(([, sizes]) => sizes[step]).reverse();
    const tip = [
      element("p", { class: "quiet" }, opPlace(stage, step)),
      ...(stage.ops.length ? [element("p", { class: "title" }, opTitle(stage.ops[step]))] : []),
      tipLine(step === device.peak_step ? "Alive, the peak" : "Alive", formatBytes(device.totals[step])),
      ...parts.map(([category, sizes]) => tipLine(spaced(category), formatBytes(sizes[step]), category)),
    ];
    if (device.earlier)
      tip.push(tipLine("before, as far in", formatBytes(this.earlierDuring(step, step + 1)), "earlier"));
    if (this.outline) tip.push(tipLine(this.outline.name, formatBytes(this.outline.totals[step]), "ink"));
    return { step, tip };
  }
}

/** The zoom's buttons, and a small picture of the whole step with a frame around what is in view. */
function zoomTools(section, view) {
  const box = section.querySelector(".overview");
  const [canvas, frame] = box.children;
  const draw = () => {
    const { context, width, height, color } = painter(canvas);
    const { totals, peak_bytes: peak } = view.device;
    const columns = columnsOf(totals, 0, totals.length, Math.min(totals.length, width));
    const x = (index) => Math.round((index * width) / columns.length);
    context.fillStyle = color("overhead");
    columns.forEach((step, at) =>
      context.fillRect(x(at), height, x(at + 1) - x(at), -height * ratio(totals[step], peak)),
    );
  };
  const pan = (event) => {
    const { left, width } = box.getBoundingClientRect();
    view.show(((event.clientX - left) / width) * view.stage.length - view.span / 2, view.span);
  };
  box.addEventListener("pointerdown", (event) => {
    box.setPointerCapture(event.pointerId);
    pan(event);
  });
  box.addEventListener("pointermove", (event) => box.hasPointerCapture(event.pointerId) && pan(event));
  byId("zoom-in").addEventListener("click", () => view.zoom(1 / 2));
  byId("zoom-out").addEventListener("click", () => view.zoom(2));
  byId("zoom-reset").addEventListener("click", () => view.showAll());
  view.on(["device"], draw);
  whenRepaintIsDue(box, draw);
  view.on(["device", "from", "to"], () => {
    const { length } = view.stage;
    styled(frame, { left: percent(view.from / length), width: percent(view.span / length) });
    frame.hidden = byId("zoom-out").disabled = byId("zoom-reset").disabled = view.span === length;
    byId("zoom-in").disabled = view.span <= FEWEST_OPS;
  });
}
