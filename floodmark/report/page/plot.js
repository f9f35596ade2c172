const LEAST_DRAG = 6; // pixels: a shorter one is a click

/**
 * A chart's area, with the ops from left to right. It zooms, pans, marks the chosen op and shows a tip.
 * `find(x, y)` tells what is at that pixel: a `step` to choose, and the lines of a `tip`.
 */
class Plot {
  constructor(view, label, find) {
    Object.assign(this, { view, find });
    this.canvas = element("canvas", {});
    this.marks = element("div", { class: "marks" });
    [this.cursor, this.hair, this.band, this.tip] = ["cursor", "hair", "band", "tip"].map((name) =>
      element("div", { class: name, hidden: "" }),
    );
    const slider = { class: "area", role: "slider", tabindex: 0, "aria-label": label, "aria-valuemin": 1 };
    this.area = element("div", slider, this.marks, this.canvas, this.cursor, this.hair, this.band, this.tip);
    this.axis = element("div", { class: "axis" });
    view.on(["device", "step", "from", "to"], () => this.markChoice());
    view.on(["device", "from", "to"], () => {
      this.leave();
      this.drawAxis();
    });
    whenRepaintIsDue(this.area, () => this.drawAxis());
    this.listen();
  }

  listen() {
    const on = (name, listener) => this.area.addEventListener(name, listener, { passive: false });
    on("pointerdown", (event) => {
      if (event.button !== 0) return;
      this.area.setPointerCapture(event.pointerId);
      this.anchor = this.place(event).x;
    });
    on("pointermove", (event) => this.move(this.place(event)));
    on("pointerup", (event) => this.release(this.place(event)));
    on("pointercancel", () => this.stop()); // a finger scrolls the page
    on("pointerleave", (event) => event.pointerType === "touch" || this.leave());
    on("blur", () => this.leave());
    on("dblclick", () => this.view.showAll());
    on("wheel", (event) => this.turn(event));
    on("keydown", (event) => {
      const { step, span } = this.view;
      const stride = Math.ceil(span / 20);
      const places = { ArrowDown: step - 1, ArrowUp: step + 1, PageDown: step - stride, PageUp: step + stride };
      const place = { ...places, Home: 0, End: Infinity }[event.key];
      if (place === undefined || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      this.view.choose(place);
    });
  }

  place(event) {
    const { left, top, width, height } = this.area.getBoundingClientRect();
    return { x: clamp(event.clientX - left, 0, width - 0.01), y: clamp(event.clientY - top, 0, height) };
  }

  stepAt(x) {
    return Math.min(this.view.from + Math.floor((x / this.area.clientWidth) * this.view.span), this.view.to - 1);
  }

  isDragged(x) {
    return this.anchor !== undefined && Math.abs(x - this.anchor) >= LEAST_DRAG;
  }

  move({ x, y }) {
    this.band.hidden = !this.isDragged(x);
    if (this.band.hidden) return this.hover(x, y);
    this.leave();
    styled(this.band, { left: `${Math.min(x, this.anchor)}px`, width: `${Math.abs(x - this.anchor)}px` });
  }

  release({ x, y }) {
    if (this.isDragged(x)) {
      const [first, last] = [Math.min(x, this.anchor), Math.max(x, this.anchor)].map((edge) => this.stepAt(edge));
      this.view.show(first, last + 1 - first);
    } else if (this.anchor !== undefined) {
      this.view.choose(this.find(x, y).step);
      this.hover(x, y);
    }
    this.anchor = undefined;
    this.band.hidden = true;
  }

  stop() {
    this.anchor = undefined;
    this.band.hidden = true;
    this.leave();
  }

  /** The wheel alone scrolls the page. With Ctrl, or as a pinch, it zooms; sideways, it pans. */
  turn(event) {
    const [across, down] = event.shiftKey ? [event.deltaX || event.deltaY, 0] : [event.deltaX, event.deltaY];
    const { view, area } = this;
    if (event.ctrlKey || event.metaKey) {
      if (down) view.zoom(2 ** (clamp(down, -50, 50) / 100), this.place(event).x / area.clientWidth);
    } else if (Math.abs(across) > Math.abs(down) && view.span < view.stage.length) {
      view.show(
        view.from + Math.sign(across) * Math.ceil((Math.abs(across) / area.clientWidth) * view.span),
        view.span,
      );
    } else {
      return;
    }
    event.preventDefault();
  }

  hover(x, y) {
    const { step, tip } = this.find(x, y);
    this.hair.hidden = false;
    this.hair.style.left = percent(this.view.across(step + 0.5));
    this.tip.hidden = !tip.length;
    this.tip.replaceChildren(...tip);
    const [room, { offsetWidth: width, offsetHeight: height }] = [this.area.clientWidth, this.tip];
    const left = x + 16 + width <= room ? x + 16 : Math.max(x - 16 - width, Math.min(0, room - width));
    styled(this.tip, { left: `${left}px`, top: `${clamp(y - height / 2, 0, this.area.clientHeight - height)}px` });
  }

  leave() {
    this.hair.hidden = this.tip.hidden = true;
  }

  markChoice() {
    const { step, stage, device } = this.view;
    const across = this.view.across(step + 0.5);
    this.cursor.hidden = across < 0 || across > 1;
    this.cursor.style.left = percent(across);
    this.area.setAttribute("aria-valuemax", stage.length);
    this.area.setAttribute("aria-valuenow", step + 1);
    this.area.setAttribute("aria-valuetext", `${opPlace(stage, step)}, ${formatBytes(device.totals[step])}`);
  }

  /** Ops are numbered from 1, with a label at multiples of 1, 2 or 5 times a power of ten. */
  drawAxis() {
    const { from, to, span } = this.view;
    const least = Math.max(1, (span * 64) / Math.max(this.area.clientWidth, 1));
    const power = 10 ** Math.floor(Math.log10(least));
    const spacing = [1, 2, 5, 10].map((factor) => factor * power).find((each) => each >= least);
    const labels = [element("b", {}, "op")];
    for (let number = Math.ceil((from + 1) / spacing) * spacing; number <= to; number += spacing) {
      const across = this.view.across(number - 0.5);
      const hasRoom = (1 - across) * this.area.clientWidth > 3 * String(number).length;
      if (hasRoom) labels.push(styled(element("span", {}, digits.format(number)), { left: percent(across) }));
    }
    this.axis.replaceChildren(...labels);
  }
}

const tipLine = (label, value, color) =>
  element(
    "p",
    { class: "pairing" },
    element("span", {}, ...(color ? [swatch(color)] : []), label),
    element("b", {}, value),
  );
