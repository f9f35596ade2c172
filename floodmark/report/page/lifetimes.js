const THINNEST_SEEN = 1 / 400; // of the peak: about a pixel

/** How high the bars reach over each step. Both calls take a time that is logarithmic in the number of steps. */
class Skyline {
  constructor(length) {
    this.length = length;
    this.highest = new Float64Array(4 * length + 4); // anywhere in a node's steps
    this.floor = new Float64Array(4 * length + 4); // in all of them
  }

  over(start, end, node = 1, low = 0, high = this.length) {
    if (end <= low || high <= start) return 0;
    if (start <= low && high <= end) return this.highest[node];
    const middle = (low + high) >> 1;
    const [left, right] = [
      this.over(start, end, 2 * node, low, middle),
      this.over(start, end, 2 * node + 1, middle, high),
    ];
    return Math.max(this.floor[node], left, right);
  }

  raise(start, end, top, node = 1, low = 0, high = this.length) {
    if (end <= low || high <= start) return;
    this.highest[node] = Math.max(this.highest[node], top);
    if (start <= low && high <= end) {
      this.floor[node] = Math.max(this.floor[node], top);
      return;
    }
    const middle = (low + high) >> 1;
    this.raise(start, end, top, 2 * node, low, middle);
    this.raise(start, end, top, 2 * node + 1, middle, high);
  }
}

/**
 * Lays each tensor on those that live longer. Those too thin to see go beneath all, or others would seem to float on
 * them. Heights are shares of the peak.
 */
function piled(tensors, device) {
  const scrambled = ({ index }) => Math.imul(index, 0x9e3779b1) >>> 0; // in their own order, a chain would be a staircase
  const skyline = new Skyline(device.stage.length);
  const bars = tensors.map((tensor) => {
    const share = ratio(tensor.bytes, device.peak_bytes);
    return { tensor, share, isSeen: share >= THINNEST_SEEN, length: tensor.end - tensor.start, tie: scrambled(tensor) };
  });
  bars.sort((a, b) => a.isSeen - b.isSeen || b.length - a.length || a.tie - b.tie);
  return bars.map(({ tensor, share }) => {
    const low = skyline.over(tensor.start, tensor.end);
    skyline.raise(tensor.start, tensor.end, low + share);
    return { tensor, low, high: low + share };
  });
}

const barColor = (tensor) => (tensor.retained ? "retained" : tensor.category);
const makerOf = ({ op, layer }) => opTitle({ type: op, layer });
const lifeText = ({ start, end }) =>
  end - start > 1 ? `ops ${digits.format(start + 1)} to ${digits.format(end)}` : `op ${digits.format(end)}`;

/** As much as fits, in one line or two. */
function labelBar(paint, tensor, left, right, upper, lower) {
  const [line, middle] = [12 * paint.scale, (upper + lower) / 2];
  if (lower - upper < line) return;
  const ink = ["retained", "weights"].includes(barColor(tensor)) ? "on-dark" : "on-light";
  const [name, size] = [tensor.layer || tensor.op, formatBytes(tensor.bytes)];
  if (lower - upper < 3 * line) {
    paint.label([`${name}  ${size}  ${shapeText(tensor)}`, `${name}  ${size}`, size], left, right, middle, ink);
  } else {
    paint.label([makerOf(tensor), name, tensor.op], left, right, middle - 0.6 * line, ink);
    paint.label([`${size}  ${shapeText(tensor)}`, size], left, right, middle + 0.6 * line, ink);
  }
}

/** A bar for each tensor that comes or goes in the step: as long as it lives, and as thick as it is large. */
class Lifetimes {
  constructor(section, view) {
    Object.assign(this, { section, view });
    this.plot = new Plot(view, "Tensors' lifetimes; the chosen op", (x, y) => this.find(x, y));
    this.frame = element("div", { class: "frame", hidden: "" });
    this.plot.area.append(this.frame);
    this.plot.area.addEventListener("pointerleave", () => (this.frame.hidden = true));
    this.legend = element("div", { class: "legend" });
    section.append(element("figure", {}, this.plot.area, this.plot.axis), this.legend);
    view.on(["device"], () => this.open());
    view.on(["device", "from", "to", "module"], () => this.draw());
    view.on(["device", "step"], () => this.drawLegend());
    whenRepaintIsDue(this.plot.area, () => this.draw());
  }

  open() {
    const { device, stage } = this.view;
    const isConstant = ({ start, end, retained }) => end - start === stage.length && !retained;
    const changing = device.tensors.filter(
      (tensor) => tensor.bytes && tensor.end > tensor.start && !isConstant(tensor),
    );
    this.bars = stage.peak_only ? [] : piled(changing, device);
    this.section.hidden = !this.bars.length;
    const constant = sumOf(device.tensors.filter(isConstant), ({ bytes }) => bytes);
    this.section.querySelector("h2").textContent = `Tensors' lifetimes ${device.where}`;
    this.section.querySelector(".heading p").textContent =
      `Each bar is a tensor, as thick as it is large.${constant ? ` Left out: ${formatBytes(constant)} alive throughout.` : ""}`;
  }

  drawLegend() {
    const sizes = new Map();
    for (const { tensor } of this.bars) {
      const color = barColor(tensor);
      sizes.set(color, (sizes.get(color) ?? 0n) + (isAlive(tensor, this.view.step) ? tensor.bytes : 0n));
    }
    const names = {
      retained: "kept for the backward pass",
      ...(sizes.has("retained") && { activations: "other activations" }),
    };
    const entries = [...sizes].sort(([a], [b]) => (b === "retained") - (a === "retained"));
    this.legend.replaceChildren(
      element("span", {}, `At op ${digits.format(this.view.step + 1)}:`),
      ...entries.map(([color, size]) => legendEntry(color, names[color] ?? spaced(color), size)),
    );
  }

  draw() {
    const { from, to, stage, module, device } = this.view;
    const inView = this.bars.filter(({ tensor }) => tensor.start < to && tensor.end > from);
    const top = 1.02 * inView.reduce((most, { high }) => Math.max(most, high), 0);
    const paint = painter(this.plot.canvas);
    const { context, width, height, scale } = paint;
    const inside = within(stage, module);
    const x = (step) => Math.round(clamp(this.view.across(step), 0, 1) * width);
    const y = (level) => Math.round((1 - level / top) * height);
    this.drawn = [];
    this.frame.hidden = true;
    for (const { tensor, low, high } of inView) {
      const [upper, lower] = [y(high), y(low)];
      if (!(upper < lower)) continue; // of many thin bars, those that cross a row of pixels stand for all
      const left = Math.min(x(tensor.start), width - scale);
      const right = Math.max(x(tensor.end), left + scale);
      const [across, down] = [right - left, lower - upper];
      context.globalAlpha = inside[tensor.module] ? 1 : 0.2;
      context.fillStyle = paint.color(barColor(tensor));
      context.fillRect(left, upper, across - (across > 4 * scale), down - (down > 2 * scale));
      labelBar(paint, tensor, left, right, upper, lower);
      this.drawn.push({ tensor, left: left / scale, right: right / scale, upper: upper / scale, lower: lower / scale });
    }
    this.plot.marks.replaceChildren(...this.ruler((device.peak_bytes * BigInt(Math.round(top * 2 ** 32))) >> 32n));
  }

  /** Bars leave gaps between them, so the chart has a scale and no axis of bytes. */
  ruler(whole) {
    if (whole < 4n) return [];
    const size = 1n << BigInt((whole / 4n).toString(2).length - 1);
    const ruler = element("div", { class: "ruler" }, element("span", {}, formatBytes(size).replace(".0 ", " ")));
    return [styled(ruler, { height: percent(ratio(size, whole)) })];
  }

  find(x, y) {
    const isAt = (reach) => (bar) =>
      bar.left - reach <= x && x < bar.right + reach && bar.upper - reach <= y && y < bar.lower + reach;
    const bar = this.drawn.find(isAt(0)) ?? this.drawn.find(isAt(3));
    this.frame.hidden = !bar;
    if (!bar) return { step: this.plot.stepAt(x), tip: [] };
    const { tensor, left, right, upper, lower } = bar;
    styled(this.frame, {
      left: `${left}px`,
      top: `${upper}px`,
      width: `${right - left}px`,
      height: `${lower - upper}px`,
    });
    const tip = [
      element("p", { class: "title" }, makerOf(tensor)),
      tipLine(shapeText(tensor), formatBytes(tensor.bytes), barColor(tensor)),
      element("p", {}, `Kept for ${tensor.kept_for}`),
      element("p", { class: "quiet" }, `Alive during ${lifeText(tensor)}`),
    ];
    return { step: clamp(this.plot.stepAt(x), tensor.start, tensor.end - 1), tip };
  }
}
