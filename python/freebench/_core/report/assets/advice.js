const data = JSON.parse(document.getElementById("report").textContent);
const percent = (share) => (share === null ? "" : share === "inf" ? "∞" : `${Number((100 * share).toPrecision(2))}%`);
const lowered = new Set(data.lowered);

// The error of the shortest run of modules that lowers at least each share of the work.
const shares = Array.from({ length: 50 }, (_, i) => (i + 1) / 50);
const along = (curve) => shares.map((share) => number(curve.find(([work]) => work >= share - 1e-9)[1]));
const planned = shares.findIndex((share) => share >= data.work - 1e-9);
const series = [
  { name: "in layer order", colour: "medium", values: along(data.layer_order) },
  { name: "in the advised order", colour: "low", values: along(data.advised_order) },
  { name: "the plan, measured", colour: "good", values: shares.map((_, i) => (i === planned && lowered.size ? data.error : undefined)) },
];

const columns = { error: "output", loss_error: "loss", gradient_error: "gradient", work: "work", underflow: "become 0" };
if (data.kl !== null) columns.kl = "KL";
if (data.modules.some((each) => each.overflow)) columns.overflow = "largest, of the format's";
const body = html("tbody");
const { more, show } = paged(body, 100, (each) =>
  html("tr", {}, html("td", { class: "text" }, each.module),
    html("td", { class: lowered.has(each.module) ? "text good" : "text faint" }, lowered.has(each.module) ? "lowered" : "kept"),
    Object.keys(columns).map((key) => html("td", {}, key === "kl" ? brief(each.kl) : percent(each[key])))));

fill(document.querySelector("main"), {}, [
  html("h1", { class: lowered.size ? "good" : "medium" }, lowered.size
    ? `${lowered.size} of ${data.modules.length} modules, with ${percent(data.work)} of the work, can go to ${data.to}`
    : `No module can go to ${data.to} within the limit`),
  lowered.size > 0 && html("p", {}, `The weights go from ${brief(data.model_megabytes)} MB to ${brief(data.model_megabytes - data.megabytes)} MB. `,
    `On ${data.confirmed_on ? "unseen batches" : "a variation of the batch"}, the output is ${percent(data.unseen_error)} off, where ${percent(data.predicted_error)} was predicted. `,
    data.kl !== null && `The KL from the wide model is ${brief(data.kl)} per token. `,
    data.perplexity !== null && `The perplexity goes from ${brief(data.perplexity[0])} to ${brief(data.perplexity[1])}. `, "The plan is in lowering.yaml."),
  data.remarks.map((remark) => html("p", { class: "medium" }, remark)),
  html("h2", {}, "The output's predicted error, by the share of the work that is lowered"),
  chart(shares.map(percent), series),
  html("h2", {}, "Each module, if it alone is lowered"),
  searchBox("modules-filter", data.modules, (each) => each.module, show),
  html("div", { class: "scroll" }, html("table", { id: "modules" },
    html("thead", {}, html("tr", {}, ["module", "plan"].map((name) => html("th", { class: "text" }, name)),
      Object.values(columns).map((name) => html("th", {}, name)))), body)),
  more,
]);
