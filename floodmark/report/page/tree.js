const OPENS_FROM = 0.3; // a module with this share of the bytes starts open

/** What these tensors add up to in each module that holds any, by its number. 0 is the root. */
function grown(stage, tensors) {
  const nodes = new Map();
  const nodeOf = (index) => {
    if (!nodes.has(index)) nodes.set(index, { module: stage.modules[index], bytes: 0n, parts: {}, children: [] });
    return nodes.get(index);
  };
  const add = (node, category, bytes) => {
    node.bytes += bytes;
    node.parts[category] = (node.parts[category] ?? 0n) + bytes;
  };
  nodeOf(0);
  for (const { module, category, bytes } of tensors) if (bytes) add(nodeOf(module), category, bytes);
  for (let index = stage.modules.length - 1; index >= 0; index--) {
    const node = nodes.get(index);
    if (!node) continue;
    node.children.sort((a, b) => descending(a.bytes, b.bytes) || a.module.index - b.module.index);
    if (!index) break;
    const parent = nodeOf(node.module.parent);
    if (!parent.children.length && parent.bytes) {
      const own = { ...parent.module, name: "(its own tensors)", type: "" };
      parent.children.push({ module: own, bytes: parent.bytes, parts: { ...parent.parts }, children: [] });
    }
    parent.children.push(node);
    for (const category in node.parts) add(parent, category, node.parts[category]);
  }
  return nodes;
}

/** A module that only holds one other is shown as one with it. */
function merged(stage, node) {
  const chain = [node];
  while (chain.at(-1).children.length === 1) chain.push(chain.at(-1).children[0]);
  const [modules, { module, bytes, parts, children }] = [chain.map((each) => each.module), chain.at(-1)];
  return { module, bytes, parts, children, modules, name: joined(stage, modules), type: module.type };
}

/** A node's categories side by side, in the timeline's order. */
function stackOf(device, { parts }, whole) {
  const present = device.series.map(([category]) => category).filter((category) => category in parts);
  const piece = (category) =>
    styled(element("i", {}), { width: percent(ratio(parts[category], whole)), background: `var(--${category})` });
  return element("span", { class: "stack" }, ...present.map(piece));
}

/** What is alive during the chosen op, by layer and module, as rows that open. */
class Tree {
  toggled = new Map();

  constructor(view) {
    this.view = view;
    const name = { cell: (row) => this.nameCell(row), hint: (row) => row.name, more: 60 };
    const whole = () => this.nodes.get(0).bytes;
    const columns = [
      sizeColumn("Size", "bytes", 0),
      numberColumn("Share", "bytes", 2, 56, (row) => [shareText(row.bytes, whole())]),
      textColumn("Layer", "name", 1, { ...name, width: 170 }),
      numberColumn("By category", "bytes", 3, 120, (row) => [stackOf(view.device, row, whole())]),
      textColumn("Type", "type", 4),
    ];
    const pick = (row) => view.set({ module: row.module.index });
    this.table = new Table(byId("tree"), columns, { pick, enter: (row) => this.toggle(row) });
    view.on(["device"], () => {
      this.toggled.clear();
      byId("tree").style.setProperty("--modules", view.stage.modules.length);
    });
  }

  show(tensors, whenEmpty) {
    this.nodes = grown(this.view.stage, tensors);
    this.whenEmpty = whenEmpty;
    this.list();
    drawIcicle(this.view, this.nodes);
  }

  /** Opens the rows down to the chosen module. */
  followModule() {
    const path = pathTo(this.view.stage, this.view.module);
    for (const { index } of path.slice(0, -1)) this.toggled.set(index, true);
    if (this.table.current?.module.index !== this.view.module) this.list({ keepsPlace: true });
    drawIcicle(this.view, this.nodes);
  }

  toggle(row) {
    this.toggled.set(row.module.index, !row.isOpen);
    this.list({ keepsPlace: true }, row.module);
  }

  list(options, marked = this.view.stage.modules[this.view.module]) {
    const root = this.nodes.get(0);
    const startsOpen = ({ bytes }) => ratio(bytes, root.bytes) >= OPENS_FROM;
    const rows = [];
    const pending = root.children.map((node) => [node, 0]).reverse();
    while (pending.length) {
      const [node, depth] = pending.pop();
      const row = merged(this.view.stage, node);
      row.depth = depth;
      row.isOpen = row.children.length > 0 && (this.toggled.get(row.module.index) ?? startsOpen(row));
      rows.push(row);
      if (row.isOpen) for (const child of row.children.toReversed()) pending.push([child, depth + 1]);
    }
    this.table.show(rows, this.whenEmpty, options);
    this.table.mark(rows.find((row) => row.modules.includes(marked)));
  }

  nameCell(row) {
    const state = { class: "caret", tabindex: -1, "aria-expanded": row.isOpen, "aria-label": `What is in ${row.name}` };
    const caret = row.children.length ? element("button", state) : element("i", { class: "caret" });
    if (row.children.length) caret.addEventListener("click", () => this.toggle(row));
    return [styled(caret, { marginLeft: `${12 * Math.min(row.depth, 8)}px` }), row.name];
  }
}
