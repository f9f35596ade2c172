// Reads what data.py wrote of one stage.

async function unpacked(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
}

function rowsOf(columns) {
  const isSize = (key) => key.includes("bytes") || key === "count";
  const fields = Object.entries(columns).map(([key, values]) => [key, isSize(key) ? values.map(BigInt) : values]);
  return columns.name.map((_, index) => {
    const row = { index };
    for (const [key, values] of fields) row[key] = values[index];
    return row;
  });
}

async function readStage(number) {
  const data = await unpacked(byId(`stage-${number}`).textContent);
  const stage = { ...data, number, length: data.phases.length };
  for (const key of ["layers", "ops", "modules", "tensors"]) stage[key] = rowsOf(data[key]);
  for (const module of stage.modules) module.depth = module.index && stage.modules[module.parent].depth + 1;
  stage.devices = data.devices.map((device) => readDevice(device, stage));
  return stage;
}

function readDevice(data, stage) {
  const series = Object.entries(data.series).map(([category, sizes]) => [category, sizes.map(BigInt)]);
  return {
    ...data,
    ...Object.fromEntries(Object.entries(data.sizes).map(([key, size]) => [key, BigInt(size)])),
    stage,
    series,
    totals: totalsOf(series, stage.length),
    tensors: stage.tensors.filter((tensor) => tensor.device === data.kind),
    earlier: data.earlier && { name: data.earlier.name, totals: data.earlier.totals.map(BigInt) },
    title: data.kind === "gpu" ? data.name : "Host RAM",
    where: data.kind === "gpu" ? "on the GPU" : "in the host's RAM",
  };
}

function totalsOf(series, length) {
  return Array.from({ length }, (_, step) => sumOf(series, ([, sizes]) => sizes[step]));
}

const isAlive = (tensor, step) => tensor.start <= step && step < tensor.end;

/** The bytes of these tensors during each step. */
function curveOf(tensors, length) {
  const changes = new Array(length + 1).fill(0n);
  for (const { start, end, bytes } of tensors) {
    changes[start] += bytes;
    changes[end] -= bytes;
  }
  let total = 0n;
  return changes.slice(0, length).map((change) => (total += change));
}

/** As held_at_peak does in Python, for any step. */
function heldAt(device, step) {
  const groups = new Map();
  for (const tensor of device.tensors) {
    if (!isAlive(tensor, step)) continue;
    const held = groups.get(tensor.group);
    if (held) {
      const [start, end] = [Math.min(held.start, tensor.start), Math.max(held.end, tensor.end)];
      const sums = { count: held.count + tensor.count, bytes: held.bytes + tensor.bytes };
      groups.set(tensor.group, { ...held, ...sums, start, end });
    } else {
      groups.set(tensor.group, step < tensor.spent_from ? tensor : { ...tensor, kept_for: tensor.spent_kept_for });
    }
  }
  return [...groups.values()];
}

/** For each module, whether it is that one or inside it. A module is listed after its parent. */
function within(stage, module) {
  const inside = [];
  for (const { index, parent } of stage.modules) inside.push(index === module || (index > 0 && inside[parent]));
  return inside;
}

/** The modules from the outermost down to that one. */
function pathTo(stage, module) {
  const path = [];
  for (let at = module; at; at = stage.modules[at].parent) path.push(stage.modules[at]);
  return path.reverse();
}

/** A member of a list has only a number for its name, which says nothing without the list's. */
function joined(stage, modules) {
  const part = ({ name, parent }, at) => {
    if (parent && /^\d+$/.test(name)) return `${at ? "" : stage.modules[parent].name}.${name}`;
    return at ? ` \u203a ${name}` : name;
  };
  return modules.map(part).join("");
}

const fullName = (stage, module) => joined(stage, pathTo(stage, module));

function opPlace(stage, step) {
  return `Op ${digits.format(step + 1)} of ${digits.format(stage.length)}, ${stage.phases[step]}`;
}

const opTitle = (op) => `${op.type}${op.layer && ` in ${op.layer}`}`;
