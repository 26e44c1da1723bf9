const data = JSON.parse(document.getElementById("report").textContent);
const place = (each) => `${each.file}:${each.line}`;

const body = html("tbody");
const { more, show } = paged(body, 100, (each) =>
  html("tr", {}, html("td", { class: each.factor <= data.reach ? "high" : "" }, brief(each.factor)),
    html("td", { class: "text" }, each.kind), html("td", { class: "text" }, each.dtype),
    html("td", {}, each.largest === null ? "" : brief(each.largest)),
    html("td", { class: "text" }, each.module),
    html("td", { class: "text", title: each.file }, place(each).split("/").pop()),
    html("td", { class: "text" }, html("code", {}, each.source || each.api))));

const heads = { "may grow by": "", until: "text", dtype: "text", "largest today": "", module: "text", line: "text", source: "text" };
fill(document.querySelector("main"), {}, [
  html("h1", { class: data.findings.length ? "high" : "good" }, `Fuzzing: ${data.headline}`),
  data.remarks.map((remark) => html("p", { class: "faint" }, remark)),
  data.findings.map((each) => html("section", { class: "finding" },
    html("h2", { class: each.severity }, `${place(each)}: ${each.kind}`, each.module && `, module ${each.module}`),
    each.source && html("pre", {}, each.source),
    html("p", {}, html("strong", {}, `When ${each.change}.`)),
    html("p", {}, each.evidence), each.advice && html("p", {}, each.advice),
    each.reproducer && html("p", { class: "faint" }, `The witness, in plain PyTorch: ${each.reproducer}`))),
  html("h2", {}, "How much each line's values may grow"),
  data.margins.length === 0 ? html("p", {}, "No call overflows while one of its inputs grows by up to 65,536 times.") : [
    searchBox("margins-filter", data.margins, (each) => `${each.module} ${place(each)} ${each.source}`, show),
    html("div", { class: "scroll" }, html("table", { id: "margins" },
      html("thead", {}, html("tr", {}, Object.entries(heads).map(([name, kind]) => html("th", { class: kind }, name)))), body)),
    more],
]);
