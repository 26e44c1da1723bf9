// Small builders. Text only ever enters the page as text nodes.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(2)) if (child !== "" && child !== false) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const number = (value) => (value === "inf" ? Infinity : value);
function brief(value) {
  value = number(value);
  if (value === Infinity) return "∞";
  if (Number.isInteger(value) && Math.abs(value) < 1e9) return value.toLocaleString("en");
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e3 ? value.toExponential(1) : value.toPrecision(size < 1 ? 2 : 3);
}

const reasons = (title, counts) => Object.keys(counts).length > 0 && html("p", { class: "faint" },
  title + Object.entries(counts).sort((a, b) => b[1] - a[1]).map(([why, count]) => `${brief(count)} ${why}`).join(", "));

// Errors on a log scale. `series` is [{name, colour, values}], with one value or undefined for each of `labels`.
function chart(labels, series) {
  const [width, height, left, bottom, infinity] = [1070, 220, 50, 24, 32];
  const logs = series.flatMap((each) => each.values).filter((v) => v > 0 && v < Infinity).map(Math.log10);
  const hasInfinity = series.some((each) => each.values.includes(Infinity));
  if (!logs.length && !hasInfinity) return html("p", { class: "faint" }, "No error above zero was measured.");
  if (!logs.length) logs.push(-1);
  const top = hasInfinity ? 62 : 26; // infinite errors have a row of their own, above the axis
  const high = Math.ceil(logs.reduce((a, b) => Math.max(a, b)) + 0.01);
  const low = Math.max(high - 10, Math.floor(logs.reduce((a, b) => Math.min(a, b))));
  const x = (i) => left + ((i + 0.5) / labels.length) * (width - left);
  const y = (v) => v === Infinity ? infinity : top + ((high - Math.min(high, Math.max(low, Math.log10(v)))) / (high - low)) * (height - top - bottom);
  const parts = hasInfinity ? [svg("text", { x: 0, y: infinity + 4 }, "inf/NaN")] : [];
  for (let power = low; power <= high; power += Math.ceil((high - low) / 6)) {
    const level = y(10 ** power);
    parts.push(svg("line", { x1: left, x2: width, y1: level, y2: level }), svg("text", { x: 0, y: level + 4 }, `1e${power}`));
  }
  const longest = labels.reduce((most, label) => Math.max(most, Math.min(label.length, 26)), 1);
  const every = Math.ceil(labels.length / Math.floor((width - left) / (7 * longest + 24)));
  for (let i = Math.floor(every / 2); i < labels.length; i += every) {
    const text = labels[i].length > 26 ? "…" + labels[i].slice(-25) : labels[i];
    parts.push(svg("text", { x: x(i), y: height - 4, "text-anchor": "middle" }, text));
  }
  series.forEach(({ name, colour, values }, row) => {
    const points = values.map((value, i) => [value, i]).filter(([value]) => value !== undefined);
    const marked = points.length <= 400 ? points : points.filter(([value]) => value === Infinity).slice(0, 400);
    const dots = marked.map(([value, i]) =>
      svg("circle", { cx: x(i), cy: y(value), r: value === Infinity ? 6 : 3 }, svg("title", {}, `${labels[i]}: ${brief(value)}`)));
    const line = svg("polyline", { points: points.filter(([value]) => value < Infinity).map(([value, i]) => `${x(i)},${y(value)}`).join(" ") });
    const key = [svg("circle", { cx: left + 170 * row + 4, cy: 8, r: 4 }), svg("text", { x: left + 170 * row + 14, y: 12 }, name)];
    parts.push(svg("g", { class: colour }, line, dots, key));
  });
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" }, parts);
}

// Shows `page` items at a time within `holder`, which keeps a page with many thousands of them quick.
function paged(holder, page, draw) {
  const more = html("button", { class: "more" });
  let items = [];
  more.onclick = () => {
    holder.append(...items.splice(0, page).map(draw));
    more.hidden = !items.length;
    more.textContent = `Show more (${brief(items.length)} left)`;
  };
  const show = (all) => {
    items = [...all];
    holder.replaceChildren();
    more.onclick();
  };
  return { more, show };
}

// A search box. `apply` gets the items in which every typed word occurs.
function searchBox(id, items, textOf, apply) {
  const box = html("input", { id, type: "search", placeholder: "Filter", "aria-label": "Filter" });
  const texts = items.map((item) => textOf(item).toLowerCase());
  box.oninput = () => {
    const words = box.value.toLowerCase().split(/\s+/);
    apply(items.filter((_, i) => words.every((word) => texts[i].includes(word))));
  };
  box.oninput();
  return box;
}
