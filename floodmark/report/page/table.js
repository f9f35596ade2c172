const ROW_HEIGHT = 28; // as in page.css
const WINDOW_ROWS = 40; // what the scroller shows, and some on either side
const [NAME_WIDTH, LONGEST_NAME, CHARACTER_WIDTH, CELL_PADDING] = [104, 90, 7.4, 18];
const [LAST_NEEDED, EASY_NAME] = [3, 220]; // columns of a higher rank come only once names have this width
const collator = new Intl.Collator("en", { numeric: true });

// A column has a title, the key that it sorts by, a cell's content and its least width in pixels. Where the table is
// too narrow for all, those of the highest rank are left out: no figure is ever cut or off the screen.
const textColumn = (title, key, rank, more) => ({
  title,
  key,
  rank,
  cell: (row) => [row[key]],
  width: NAME_WIDTH,
  ...more,
});
// The end of a path tells most, so its start is what gets cut.
const pathColumn = (title, key, rank) =>
  textColumn(title, key, rank, { cell: (row) => [element("bdi", { dir: "ltr" }, row[key])], isPath: true });
const numberColumn = (title, key, rank, width, cell) => ({ title, key, rank, width, cell, numeric: true });
const sizeColumn = (title, key, rank) => ({
  ...numberColumn(title, key, rank, 94, (row) => [formatBytes(row[key])]),
  hint: (row) => `${digits.format(row[key])} bytes`,
});

/** A table that keeps only the rows in view in the document. It is one stop for Tab; Up and Down move in it. */
class Table {
  rows = [];
  shown = [];
  words = [];

  /** With no column to sort by, rows keep their order. `pick` hears of a chosen row, and `enter` of Enter on it. */
  constructor(section, columns, { sorted, pick, enter }) {
    Object.assign(this, { columns, sorted, pick, enter, fitting: columns });
    this.isDescending = sorted?.key !== "index";
    this.head = element("tr", {});
    this.body = element("tbody", {});
    this.table = element("table", { role: "grid" }, element("thead", {}, this.head), this.body);
    this.extent = element("div", {}, this.table);
    this.empty = element("p", { class: "quiet empty" });
    this.scroller = element("div", { class: "scroller", tabindex: 0 }, this.extent, this.empty);
    this.detail = element("p", { class: "detail", "aria-live": "polite" });
    this.headers = new Map(columns.map((column) => [column, this.header(column)]));
    this.scroller.addEventListener("scroll", () => this.firstInWindow() !== this.first && this.draw());
    this.scroller.addEventListener("keydown", (event) => this.press(event));
    section.querySelector("input")?.addEventListener("input", (event) => {
      this.words = event.target.value.toLowerCase().split(/\s+/).filter(Boolean);
      this.arrange();
    });
    section.append(this.scroller, this.detail);
    new ResizeObserver(() => this.fit()).observe(section);
  }

  header(column) {
    const cell = element("th", { scope: "col", class: column.numeric ? "number" : "" });
    const button = element("button", {}, column.title);
    button.addEventListener("click", () => {
      this.isDescending = column === this.sorted ? !this.isDescending : Boolean(column.numeric);
      this.sorted = column;
      this.arrange();
    });
    cell.append(this.sorted ? button : column.title);
    return cell;
  }

  show(rows, whenEmpty, { keepsPlace } = {}) {
    Object.assign(this, { rows, whenEmpty });
    const longest = ({ key }) => rows.reduce((most, row) => Math.max(most, row[key].length), 0);
    const wanted = (column) => Math.min(longest(column), LONGEST_NAME) * CHARACTER_WIDTH + (column.more ?? 0);
    const names = this.columns.filter((column) => !column.numeric);
    this.wanted = new Map(names.map((column) => [column, wanted(column) + CELL_PADDING]));
    this.current = undefined;
    this.detail.replaceChildren();
    this.arrange(keepsPlace);
    this.fit();
  }

  /** Figures keep their width. Names share the rest, and the shorter ones get all that they want first. */
  fit() {
    let room = this.scroller.clientWidth;
    if (!room || !this.wanted) return;
    const widths = new Map();
    const lack = (column, most = Infinity) =>
      Math.max(0, Math.min(this.wanted.get(column) ?? 0, most) - widths.get(column));
    for (const column of this.columns.toSorted((a, b) => a.rank - b.rank)) {
      const least = Math.min(column.width, Math.max(this.wanted.get(column) ?? Infinity, 76));
      const reserved =
        column.rank > LAST_NEEDED ? [...widths.keys()].reduce((sum, x) => sum + lack(x, EASY_NAME), 0) : 0;
      if (least + reserved > room && widths.size > 1) break;
      widths.set(column, least);
      room -= least;
    }
    const names = [...widths.keys()].filter((column) => !column.numeric).sort((a, b) => lack(a) - lack(b));
    names.forEach((column, index) => {
      const more = Math.min(lack(column), room / (names.length - index));
      widths.set(column, widths.get(column) + more);
      room -= more;
    });
    for (const column of names) widths.set(column, widths.get(column) + room / names.length);
    this.fitting = this.columns.filter((column) => widths.has(column));
    const headers = this.fitting.map((column) =>
      styled(this.headers.get(column), { width: `${widths.get(column)}px` }),
    );
    if (headers.length !== this.head.children.length || headers.some((cell) => !cell.isConnected)) {
      this.head.replaceChildren(...headers);
    }
    this.draw();
  }

  arrange(keepsPlace) {
    const texts = this.columns.filter((column) => !column.numeric);
    const has = (row, word) => texts.some(({ key }) => row[key].toLowerCase().includes(word));
    this.shown = this.rows.filter((row) => this.words.every((word) => has(row, word)));
    if (this.sorted) {
      const { key, numeric } = this.sorted;
      const compare = numeric ? (a, b) => descending(b, a) : collator.compare;
      const sign = this.isDescending ? -1 : 1;
      this.shown.sort((a, b) => sign * compare(a[key], b[key]));
      for (const header of this.headers.values()) header.removeAttribute("aria-sort");
      this.headers.get(this.sorted).setAttribute("aria-sort", this.isDescending ? "descending" : "ascending");
    }
    this.empty.hidden = this.shown.length > 0;
    this.empty.textContent = this.rows.length ? "Nothing matches." : this.whenEmpty;
    this.table.setAttribute("aria-rowcount", this.shown.length + 1);
    this.extent.style.height = `${(this.shown.length + 1) * ROW_HEIGHT}px`;
    if (!keepsPlace) this.scroller.scrollTop = 0;
    this.draw();
  }

  press(event) {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move && this.shown.length) {
      event.preventDefault();
      const at = this.shown.indexOf(this.current);
      const top = Math.ceil(this.scroller.scrollTop / ROW_HEIGHT);
      this.choose(this.shown[clamp(at < 0 ? top : at + move, 0, this.shown.length - 1)]);
    } else if (event.key === "Enter" && event.target === this.scroller && this.current) {
      this.enter?.(this.current);
    }
  }

  /** Spells the row out under the table, with what its columns had no room for. */
  choose(row) {
    this.mark(row);
    this.pick?.(row);
    if (!this.sorted) return;
    const facts = this.columns.map((column) => [column.title, this.textOf(column, row)]).filter(([, text]) => text);
    this.detail.replaceChildren(
      ...facts.map(([title, text]) => element("span", {}, `${title} `, element("b", {}, text))),
    );
  }

  /** Highlights a row, and scrolls the table so that it shows: in the middle, if it was far off. */
  mark(row) {
    if (row !== this.current) this.detail.replaceChildren();
    this.current = row;
    const [at, { scrollTop, clientHeight }] = [this.shown.indexOf(row), this.scroller];
    const [least, most] = [(at + 2) * ROW_HEIGHT - clientHeight, at * ROW_HEIGHT];
    const nearest = clamp(scrollTop, least, most);
    const isFar = Math.abs(nearest - scrollTop) > 2 * ROW_HEIGHT;
    if (at >= 0) this.scroller.scrollTop = isFar ? (least + most) / 2 : nearest;
    this.draw();
  }

  /** Moves in strides, so that scrolling a little leaves the rows alone. */
  firstInWindow() {
    const stride = WINDOW_ROWS / 4;
    return Math.max(0, Math.floor(this.scroller.scrollTop / ROW_HEIGHT / stride) - 1) * stride;
  }

  draw() {
    this.first = this.firstInWindow();
    if (this.body.contains(document.activeElement)) this.scroller.focus({ preventScroll: true });
    this.extent.style.paddingTop = `${this.first * ROW_HEIGHT}px`;
    const lines = this.shown.slice(this.first, this.first + WINDOW_ROWS).map((row, index) => {
      const state = { "aria-rowindex": this.first + index + 2, "aria-selected": row === this.current };
      const line = element("tr", state, ...this.fitting.map((column) => this.cell(column, row)));
      line.addEventListener("click", (event) => event.target.closest("button") || this.choose(row));
      return line;
    });
    this.body.replaceChildren(...lines);
  }

  cell(column, row) {
    const kind = column.numeric ? "number" : column.isPath ? "path" : "";
    const cell = element("td", { class: kind }, ...column.cell(row));
    cell.title = column.hint?.(row) ?? cell.textContent;
    return cell;
  }

  textOf(column, row) {
    return this.cell(column, row).title;
  }
}
