// Sizes are BigInts throughout. Text reaches the document only as text nodes and attribute values.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const digits = new Intl.NumberFormat("en-US");

/** Rounds as format_bytes does in Python, so that tables agree with sentences. */
function formatBytes(size) {
  for (let power = UNITS.length - 1; power > 0; power--) {
    const unit = 1024n ** BigInt(power);
    if (size >= unit) {
      const tenths = ((size * 20n) / unit + 1n) / 2n;
      return `${digits.format(tenths / 10n)}.${tenths % 10n} ${UNITS[power]}`;
    }
  }
  return `${size} B`;
}

/** part / whole as a plain number, however large both are. */
const ratio = (part, whole) => (whole ? Number((part << 32n) / whole) / 2 ** 32 : 0);
const percent = (share) => `${100 * share}%`;
const larger = (a, b) => (a > b ? a : b);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const descending = (a, b) => (a < b) - (a > b);
const sumOf = (items, size) => items.reduce((sum, item) => sum + size(item), 0n);
const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${digits.format(count)} ${noun}${Number(count) === 1 ? "" : "s"}`;
const spaced = (key) => key.replaceAll("_", " ");

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** The page's policy forbids style attributes, but not the style object. */
function styled(target, style) {
  Object.assign(target.style, style);
  return target;
}

const swatch = (color) => styled(element("i", { class: "swatch" }), { background: `var(--${color})` });

function legendEntry(color, label, size) {
  return element("span", {}, swatch(color), `${label} `, element("b", {}, formatBytes(size)));
}

function shareText(part, whole) {
  const share = 100 * ratio(part, whole);
  if (part && share < 0.5) return "<1%";
  return part < whole && share >= 99.5 ? ">99%" : `${Math.round(share)}%`;
}

const shapeText = ({ count, dtype, shape }) => `${count > 1n ? `${digits.format(count)} x ` : ""}${dtype}${shape}`;

/** Clears a canvas and sizes it to its box. Coordinates are the screen's own pixels, so that edges are sharp. */
function painter(canvas) {
  const scale = devicePixelRatio;
  const width = (canvas.width = Math.round(canvas.clientWidth * scale));
  const height = (canvas.height = Math.round(canvas.clientHeight * scale));
  const context = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  const colors = {};
  const color = (name) => (colors[name] ??= style.getPropertyValue(`--${name}`));
  context.font = `${11 * scale}px ${style.fontFamily}`;
  context.textBaseline = "middle";
  /** Writes the first of the texts that fits between two edges. */
  const label = (texts, left, right, middle, ink) => {
    const room = right - left - 8 * scale;
    const fitting = room > 16 * scale && texts.find((text) => context.measureText(text).width <= room);
    context.fillStyle = color(ink);
    if (fitting) context.fillText(fitting, left + 4 * scale, middle);
  };
  return { context, width, height, scale, color, label };
}

/** Calls back when a box changes its size, and when the colours change. */
function whenRepaintIsDue(box, draw) {
  new ResizeObserver(() => draw()).observe(box);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => draw());
}
