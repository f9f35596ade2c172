// The tables of tensors, layers and ops. Each is about the chosen device.

/** What is alive during the chosen op: the tree, and beside it the tensors of the chosen module. */
function listAlive(view) {
  const tree = new Tree(view);
  const size = sizeColumn("Size", "bytes", 0);
  const life = (tensor) => {
    const [left, width] = [tensor.start, tensor.end - tensor.start].map((ops) => percent(ops / view.stage.length));
    const bar = styled(element("i", {}), { marginLeft: left, width, background: `var(--${barColor(tensor)})` });
    return view.stage.peak_only ? [] : [element("span", { class: "life" }, bar)];
  };
  const category = { cell: (row) => [swatch(row.category), spaced(row.category)], more: 16 };
  const columns = [
    size,
    pathColumn("Layer", "layer", 1),
    textColumn("Shape", "shape", 3, { cell: (row) => [shapeText(row)], width: 190, more: 60 }),
    textColumn("Kept for", "kept_for", 2, { width: 130 }),
    textColumn("Category", "category", 4, category),
    textColumn("Made by", "op", 6, { hint: (row) => `${row.op}: ${row.name}` }),
    { ...numberColumn("Lifetime", "start", 5, 96, life), hint: (row) => (view.stage.peak_only ? "" : lifeText(row)) },
  ];
  const table = new Table(byId("tensors"), columns, { sorted: size });
  let [held, whenEmpty] = [[], ""];
  view.on(["device", "step"], () => {
    const { device, stage, step } = view;
    const [total, op] = [device.totals[step], stage.ops[step]];
    const when = total === device.peak_bytes ? "at the peak" : "at this op";
    byId("alive").querySelector("h2").textContent = `${formatBytes(total)} alive ${device.where} ${when}`;
    byId("moment").textContent = `${opPlace(stage, step)}${op ? `: ${opTitle(op)} (${op.name})` : ""}`;
    held = heldAt(device, step);
    whenEmpty = total ? "A saved report lists tensors only at the compute device's peak." : "No tensor is alive here.";
    tree.show(held, whenEmpty);
  });
  view.on(["module"], () => tree.followModule());
  view.on(["device", "step", "module"], () => {
    const { stage, module } = view;
    const inside = within(stage, module);
    byId("tensors").querySelector("h3").textContent = `Tensors${module ? ` of ${fullName(stage, module)}` : ""}`;
    byId("all-layers").hidden = !module;
    table.show(
      held.filter((tensor) => inside[tensor.module]),
      held.length ? "It holds nothing here." : whenEmpty,
    );
  });
  byId("all-layers").addEventListener("click", () => view.set({ module: 0 }));
}

function listLayers(view) {
  const atPeak = sizeColumn("At peak", "held_bytes", 0);
  const columns = [
    atPeak,
    sizeColumn("Weights", "weight_bytes", 2),
    sizeColumn("Output", "output_bytes", 3),
    pathColumn("Layer", "name", 1),
    textColumn("Type", "type", 4),
    textColumn("Runs on", "device", 5),
    numberColumn("Order", "index", 6, 76, (row) => [digits.format(row.index + 1)]),
  ];
  const table = new Table(byId("layers"), columns, { sorted: atPeak });
  view.on(["device"], () => {
    const { device, stage } = view;
    for (const layer of stage.layers) layer.held_bytes = BigInt(device.held_by_layer[layer.index]);
    byId("layers").hidden = !stage.layers.length;
    byId("layers").querySelector("h2").textContent = `Layers ${device.where}`;
    const own = stage.layers.filter((layer) => layer.device === device.kind || layer.held_bytes);
    table.show(own, "No layer runs here, or holds anything here at the peak.");
  });
}

function listOps(view) {
  const reveal = (op) => {
    view.choose(op.index);
    byId("timeline").scrollIntoView({ block: "start" });
    byId("timeline").querySelector(".area").focus({ preventScroll: true });
  };
  const link = (op) => {
    const label = { class: "link", "aria-label": `Show op ${op.index + 1} on the timeline`, tabindex: -1 };
    const button = element("button", label, digits.format(op.index + 1));
    button.addEventListener("click", () => reveal(op));
    return [button];
  };
  const order = numberColumn("Op", "index", 0, 68, link);
  const columns = [
    order,
    sizeColumn("Alive", "live_bytes", 1),
    sizeColumn("Output", "output_bytes", 3),
    sizeColumn("Scratch", "scratch_bytes", 4),
    textColumn("Type", "type", 2, { width: 88 }),
    pathColumn("Layer", "layer", 5),
    textColumn("Phase", "phase", 6),
    pathColumn("Name", "name", 7),
  ];
  const table = new Table(byId("ops"), columns, { sorted: order, pick: (op) => view.choose(op.index), enter: reveal });
  view.on(["device"], () => {
    const { device, stage } = view;
    byId("ops").hidden = !stage.ops.length;
    byId("ops").querySelector("h2").textContent = `Ops ${device.kind === "gpu" ? "on the GPU" : "on the host"}`;
    table.show(
      stage.ops.filter((op) => op.device === device.kind),
      "No op runs here.",
    );
  });
  view.on(["device", "step"], () => table.mark(view.stage.ops[view.step]));
}
