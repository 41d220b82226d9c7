// Units, elements and tables. Names from the JVM only ever become text nodes.

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const themed = name => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// In the order of a method's class of frame.
const KINDS = [["Application", 27, 92], ["JDK", 145, 42], ["JVM and native", 210, 62], ["Kernel", 270, 52], ["Other", 220, 12]];
const PARTS = ["CPU", "Run queue", "Locks", "Safepoints", "Other waits"];
const PAGE_ROWS = 200;

const kindOf = label => data.methods[label]?.[0] ?? 4;
const isMethod = label => label < data.methods.length;
const count = value => Math.round(value).toLocaleString("en-US");
const percent = (part, whole) => (whole > 0 ? `${(100 * part / whole).toFixed(1)}%` : "-");
const moment = ns => `${(ns / 1e9).toFixed(3)} s`;
const sum = values => values.reduce((total, value) => total + value, 0);
const calls = (value, isExact) => (isExact ? "" : "~") + count(value);

function scaled(value, units) {
  const power = units.findLastIndex((_, power) => power === 0 || value >= 1000 ** power * 0.9995);
  const shown = value / 1000 ** power;
  const digits = power === 0 || shown >= 99.95 ? 0 : shown >= 9.995 ? 1 : 2;
  return value === 0 ? "0" : `${shown.toFixed(digits)} ${units[power]}`.trim();
}
const time = ns => scaled(ns, ["ns", "µs", "ms", "s"]);
const bytes = size => scaled(size, ["B", "kB", "MB", "GB", "TB"]);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(child => child !== null));
  return made;
}
const soft = (text, tag = "span") => element(tag, { className: "soft" }, text);

function styled(className, css) {
  const made = element("span", { className });
  made.style.cssText = css;
  return made;
}
const swatch = colour => styled("swatch", `background: ${colour}`);
const kindColour = (kind, shift = 0) => `hsl(${KINDS[kind][1] + shift * 9} ${KINDS[kind][2]}% ${74 + shift * 5}%)`;

function meter(text, share) {
  return Object.assign(styled("meter", `--share: ${100 * share}%`), { textContent: text });
}

function partsBar(parts) {
  const title = parts.map((ns, part) => `${PARTS[part]}: ${time(ns)}`).join("\n");
  const pieces = parts.map((ns, part) => styled("", `flex: ${ns}; background: var(--part${part})`));
  return element("span", { className: "parts", title }, ...pieces);
}

// A Java method's package, and the rest.
function splitName(label) {
  const text = data.labels[label];
  const [, head, tail] = (kindOf(label) < 2 && /^([^( ]*\.)([^.( ]+\.[^.( ]+(?:[( ].*)?)$/.exec(text)) || [0, "", text];
  return [head, tail];
}

// The package comes last, since that is what a narrow column may cut.
function methodName(label) {
  const [head, tail] = splitName(label);
  return element("span", { title: data.labels[label] }, swatch(kindColour(kindOf(label))), tail, " ", soft(head.slice(0, -1)));
}

function onActivate(target, action) {
  target.tabIndex = 0;
  target.onclick = event => { event.stopPropagation(); action(); };
  target.onkeydown = event => event.key === "Enter" && target.onclick(event);
  return target;
}

function methodLink(label) {
  return label === null ? "" : onActivate(Object.assign(methodName(label), { className: "link" }), () => methods.reveal(label));
}

// A column has a `title`, a `value` (null if it was not measured) and maybe `show` and `isText`. A column without
// any value is left out. With `sortBy`, a click on a title sorts.
function table(columns, rows, { sortBy, onChoose, isChosen, onSort, isAscending = false } = {}) {
  const shown = columns.filter(column => rows.some(row => column.value(row) !== null));
  const [holder, body] = [element("div"), element("tbody")];
  let order = rows;
  const more = element("button", { className: "more", onclick: () => extend() });

  const cell = (column, row) => {
    const value = column.value(row);
    return element("td", { className: column.isText ? "text" : "" }, value === null ? "" : (column.show ?? String)(value, row));
  };
  function extend() {
    for (const row of order.slice(body.rows.length, body.rows.length + PAGE_ROWS)) {
      const line = element("tr", { className: isChosen?.(row) ? "chosen" : "" }, ...shown.map(column => cell(column, row)));
      body.append(line);
      if (!onChoose) continue;
      onActivate(line, () => {
        body.querySelector(".chosen")?.classList.remove("chosen");
        line.classList.add("chosen");
        onChoose(row);
      });
    }
    more.textContent = `Show more of the other ${count(order.length - body.rows.length)}`;
    more.hidden = order.length === body.rows.length;
  }
  function sort(column, ascending) {
    [sortBy, isAscending] = [column.title, ascending];
    const keyed = rows.map(row => [column.value(row) ?? (column.isText ? "" : -1), row]);
    order = keyed.sort(([a], [b]) => (a < b ? -1 : a > b ? 1 : 0) * (ascending ? 1 : -1)).map(([, row]) => row);
    titles.forEach((title, index) => title.ariaSort = shown[index] === column ? (ascending ? "ascending" : "descending") : null);
    onSort?.({ sortBy, isAscending });
    body.replaceChildren();
    extend();
  }
  const titles = shown.map(column => {
    const title = element("th", { className: column.isText ? "text" : "" }, column.title);
    return sortBy ? onActivate(title, () => sort(column, column.title === sortBy ? !isAscending : !!column.isText)) : title;
  });
  const first = shown.find(column => column.title === sortBy);
  if (first) sort(first, isAscending); else extend();
  holder.append(element("table", {}, element("thead", {}, element("tr", {}, ...titles)), body), more);
  return holder;
}

const blank = text => element("p", { className: "blank" }, text);

function showTip(event, lines) {
  const tip = byId("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.filter(Boolean).map(line => element("div", {}, line)));
  tip.style.left = "0";
  const isLow = event.clientY + tip.offsetHeight + 24 > innerHeight;
  tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${isLow ? event.clientY - tip.offsetHeight - 10 : event.clientY + 18}px`;
}

// Sizes a canvas for the screen's pixels, and clears it.
function brushFor(canvas, height) {
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, height * devicePixelRatio];
  const brush = canvas.getContext("2d");
  brush.scale(devicePixelRatio, devicePixelRatio);
  brush.font = `12px ${getComputedStyle(canvas).fontFamily}`;
  brush.textBaseline = "middle";
  return brush;
}

function keepDrawn(target, draw) {
  new ResizeObserver(draw).observe(target);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

// `*` is the only wildcard, and case does not matter.
function matcher(query) {
  const pieces = query.trim().toLowerCase().replace(/::|#/g, ".").split("*");
  return text => {
    const plain = text.toLowerCase().replace(/::|#/g, ".");
    let from = 0;
    return pieces.every(piece => (from = plain.indexOf(piece, from)) >= 0 && (from += piece.length) >= 0);
  };
}
