const PHASES = ["forward", "backward", "update"];
const LISTED_LOOPS = 3; // the others are folded away
const LEAST_BOX_WIDTH = 28; // pixels: a narrower box could have no name
const NAMED_OP_WIDTH = 56; // pixels for each op, from which the lane of layers names the ops

/** Strips under the timeline that tell what runs: the layer, the phase, and each loop's own ops. */
class Lanes {
  constructor(view) {
    this.view = view;
    this.box = element("div", { class: "lanes" });
    view.on(["device"], () => this.build());
    view.on(["device", "from", "to"], () => this.draw());
    whenRepaintIsDue(this.box, () => this.draw());
  }

  build() {
    const { ops, phases, loops } = this.view.stage;
    this.painters = [];
    // Ops that do not depend on each other interleave, so phases have no borders: each has a lane.
    const present = PHASES.filter((phase) => phases.includes(phase));
    const ofPhase = (phase) => this.marked("phase", phase, "live", phases.keys(), (step) => phases[step] === phase);
    const folded = loops.slice(LISTED_LOOPS).map((loop) => this.loop(loop));
    const summary = element("summary", {}, counted(folded.length, "more loop"));
    this.box.replaceChildren(
      ...(ops.length ? [this.lane("running", "", (canvas) => this.drawNames(canvas))] : []),
      ...(present.length > 1 ? present.map(ofPhase) : []),
      ...loops.slice(0, LISTED_LOOPS).map((loop) => this.loop(loop)),
      ...(folded.length ? [element("details", {}, summary, ...folded)] : []),
    );
  }

  lane(kind, title, draw) {
    const canvas = element("canvas", {});
    this.painters.push(() => canvas.clientWidth && draw(canvas));
    return element("div", { class: `lane ${kind}` }, element("span", {}, title), canvas);
  }

  marked(kind, title, color, candidates, isMarked = () => true) {
    const steps = [...candidates].filter(isMarked);
    return this.lane(kind, title, (canvas) => {
      const paint = painter(canvas);
      paint.context.fillStyle = paint.color(color);
      const least = (kind === "phase" ? 1 : 3) * paint.scale; // a cuDNN layer is one op
      let painted = 0;
      for (const step of steps) {
        if (step < this.view.from || step >= this.view.to) continue;
        const left = Math.min(Math.round(this.view.across(step) * paint.width), paint.width - least);
        const right = Math.max(Math.round(this.view.across(step + 1) * paint.width), left + least);
        if (right > painted) paint.context.fillRect(left, 0, right - left, paint.height);
        painted = right;
      }
    });
  }

  /** The label has a line of its own, so it is whole however short the loop is. */
  loop({ layer, timesteps, bytes_per_step: size, steps }) {
    const [count, each] = [BigInt(timesteps), BigInt(size)];
    const kept = each ? [", ", element("span", {}, `each keeps ${formatBytes(each)}`)] : [];
    const title = `${layer}: ${counted(count, "timestep")}`;
    const label = element("button", { class: "link", title: "Zoom to its ops" }, title, ...kept);
    label.addEventListener("click", () => this.view.show(steps[0] - 1, steps.at(-1) - steps[0] + 3));
    return element("div", { class: "loop" }, this.marked("timesteps", "loop", "accent", steps), label);
  }

  draw() {
    for (const paint of this.painters) paint();
  }

  /** A box for each stretch of one layer's ops; close up, for each op. */
  drawNames(canvas) {
    const { from, to, span, stage } = this.view;
    const isClose = canvas.clientWidth / span >= NAMED_OP_WIDTH;
    canvas.previousSibling.textContent = isClose ? "type" : "layer";
    const paint = painter(canvas);
    let isEmpty = true;
    for (let first = from, end = from + 1; first < to; first = end++) {
      const op = stage.ops[first];
      while (!isClose && end < to && stage.ops[end].layer === op.layer) end++;
      const [left, right] = [first, end].map((step) => Math.round(this.view.across(step) * paint.width));
      if (right - left < LEAST_BOX_WIDTH * paint.scale || !(isClose || op.layer)) continue;
      isEmpty = false;
      paint.context.fillStyle = paint.color("rule");
      paint.context.fillRect(left, 0, right - left - 1, paint.height);
      const cut = (name) => `${name.slice(0, Math.floor((right - left) / paint.scale / 7) - 2)}\u2026`;
      const last = op.layer.split(/[./]/).at(-1);
      const texts = isClose ? [opTitle(op), op.type, cut(op.type)] : [op.layer, last, cut(last)];
      paint.label(texts, left, right, paint.height / 2, "ink");
    }
    if (isEmpty) paint.label(["Zoom in to see which layer runs"], 0, paint.width, paint.height / 2, "quiet");
  }
}
