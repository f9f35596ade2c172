const [ICICLE_LEVELS, ICICLE_ROW] = [4, 30];
const LEAST_BOX = 0.002; // of the width

/** The tree as nested boxes, each as wide as its bytes. The chosen module fills the width; a click on it goes up. */
function drawIcicle(view, nodes) {
  const { stage } = view;
  const root = nodes.get(0);
  const above = (node) => {
    let at = nodes.get(node.module.parent);
    while (at !== root && at.children.length === 1) at = nodes.get(at.module.parent);
    return at;
  };
  const chosen = nodes.get(view.module) ?? root;
  const top = chosen === root || merged(stage, chosen).children.length ? chosen : above(chosen);
  const boxes = [];
  const first = top === root ? root : merged(stage, top);
  let level = [[{ ...first, name: fullName(stage, first.module.index) || "All layers" }, 0]];
  for (let depth = 0; depth < ICICLE_LEVELS && root.bytes; depth++) {
    const next = [];
    for (const [node, left] of level) {
      const isChosen = chosen !== root && Boolean(node.modules?.includes(chosen.module));
      const box = icicleBox(view.device, node, root.bytes, isChosen);
      box.addEventListener("click", () => view.set({ module: (isChosen ? above(node) : node).module.index }));
      const width = percent(ratio(node.bytes, top.bytes));
      boxes.push(styled(box, { left: percent(left), width, top: `${depth * ICICLE_ROW}px` }));
      let edge = left;
      for (const child of node.children) {
        const share = ratio(child.bytes, top.bytes);
        if (share < LEAST_BOX) break;
        next.push([merged(stage, child), edge]);
        edge += share;
      }
    }
    level = next;
  }
  // As high as the model is deep, so that the page stays still while the choice moves.
  const levels = Math.min(stage.modules.reduce((most, { depth }) => Math.max(most, depth), 0) + 1, ICICLE_LEVELS);
  styled(byId("icicle"), { height: `${levels * ICICLE_ROW}px` }).replaceChildren(...boxes);
}

function icicleBox(device, node, whole, isChosen) {
  const size = formatBytes(node.bytes);
  const parts = Object.entries(node.parts).map(([category, bytes]) => `\n${spaced(category)} ${formatBytes(bytes)}`);
  const title = `${node.name}: ${size}, ${shareText(node.bytes, whole)}${parts.join("")}`;
  const label = element("span", { class: "label" }, element("span", {}, node.name), element("b", {}, size));
  return element("button", { title, tabindex: -1, "aria-pressed": isChosen }, label, stackOf(device, node, node.bytes));
}
