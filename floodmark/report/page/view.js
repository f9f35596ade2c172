const FEWEST_OPS = 4; // in view, at the closest zoom

/**
 * What all parts of the page show: a `device` of a stage, the chosen `step`, the ops in view (`from`, and up to `to`),
 * and the chosen `module`, which is 0 for all.
 */
class View {
  listeners = [];

  on(keys, listener) {
    this.listeners.push([keys, listener]);
  }

  set(values) {
    const changed = Object.keys(values).filter((key) => this[key] !== values[key]);
    Object.assign(this, values);
    for (const [keys, listener] of this.listeners) if (keys.some((key) => changed.includes(key))) listener();
  }

  get stage() {
    return this.device.stage;
  }

  get span() {
    return this.to - this.from;
  }

  /** How far across a chart the start of that step is. */
  across(step) {
    return (step - this.from) / this.span;
  }

  open(device) {
    this.set({ device, step: device.peak_step, from: 0, to: device.stage.length, module: 0 });
  }

  /** The view follows a step that is outside it. */
  choose(wanted) {
    const step = clamp(wanted, 0, this.stage.length - 1);
    const isInView = this.from <= step && step < this.to;
    this.set({ step, ...(isInView ? {} : this.range(step - this.span / 2, this.span)) });
  }

  range(from, span) {
    const count = Math.min(Math.max(Math.round(span), FEWEST_OPS), this.stage.length);
    const first = clamp(Math.round(from), 0, this.stage.length - count);
    return { from: first, to: first + count };
  }

  show(from, span) {
    this.set(this.range(from, span));
  }

  showAll() {
    this.show(0, this.stage.length);
  }

  /** Keeps one place still: the one at that share of the width, or else the chosen op. */
  zoom(factor, share) {
    const chosen = this.across(this.step + 0.5);
    const still = share ?? (chosen > 0 && chosen < 1 ? chosen : 0.5);
    const span = Math.max((factor > 1 ? Math.ceil : Math.floor)(this.span * factor), FEWEST_OPS);
    this.show(this.from + still * (this.span - span), span);
  }
}
