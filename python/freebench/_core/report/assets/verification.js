const data = JSON.parse(document.getElementById("report").textContent);
const colours = { error: "high", warning: "medium", pass: "good", SKIP: "faint" };
const status = (each) => html("td", { class: `text ${colours[each.status]}` }, each.status.toLowerCase());
const text = (content) => html("td", { class: "text wrapped" }, content);

function table(id, title, items, heads, draw) {
  if (!items.length) return [];
  const body = html("tbody");
  const { more, show } = paged(body, 100, (each) => html("tr", {}, draw(each)));
  const head = Object.entries(heads).map(([name, kind]) => html("th", { class: kind }, name));
  return [html("h2", {}, title),
    searchBox(`${id}-filter`, items, (each) => `${each.call} ${each.status} ${each.where} ${each.reason}`, show),
    html("div", { class: "scroll" }, html("table", { id }, html("thead", {}, html("tr", {}, head)), body)), more];
}

const order = ["pass", "warning", "error", "SKIP"];
fill(document.querySelector("main"), {}, [
  html("h1", { class: data.counts.error ? "high" : data.counts.warning || !data.counts.pass ? "medium" : "good" },
    data.verdict[0].toUpperCase() + data.verdict.slice(1)),
  html("p", {}, `Each call ran by itself, against float64 on the CPU; ${brief(data.with_backward)} also in backward.`,
    data.with_drawn_inputs > 0 && ` The inputs of ${brief(data.with_drawn_inputs)} were drawn to fit the dump's statistics.`),
  reasons("Skipped: ", data.skipped),
  data.warnings.map((warning) => html("p", { class: "medium" }, warning)),
  table("apis", "By API", data.apis,
    { API: "text", verdict: "text", pass: "", warning: "", error: "", skipped: "", "worst error": "", reason: "text" },
    (each) => [text(each.api), status(each), order.map((name) => html("td", {}, each.counts[name] ? brief(each.counts[name]) : "")),
      html("td", {}, each.error === null ? "" : brief(each.error)), text(each.reason)]),
  table("calls", "Calls that do not pass", data.calls,
    { call: "text", verdict: "text", line: "text", result: "text", reason: "text" },
    (each) => [text(each.call), status(each), text(each.where),
      text(each.shape ? `${each.dtype.replace("torch.", "")} [${each.shape.join(", ")}]` : ""), text(each.reason)]),
  html("p", { class: "faint" }, "The accuracy_checking tables beside this page have a row for every call and every result."),
]);
