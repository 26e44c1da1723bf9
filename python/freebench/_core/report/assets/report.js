const report = JSON.parse(document.getElementById("report").textContent);
const ranks = [...new Set(report.apis.map((row) => row.rank))].sort((a, b) => a - b);
const counted = (count, noun) => `${brief(count)} ${noun}${count === 1 ? "" : "s"}`;
const place = (site) => (site.file ? `${site.file.split("/").pop()}:${site.line}` : "an unknown line");

const percent = (share) => (number(share) === Infinity ? "∞" : `${brief(100 * share)}%`);
const errorOf = (step) => number(step.gradient_error ?? step.output_error ?? step.loss_error);
// Calls that compute nothing, or that another check covers.
const ROUTINE = ["view", "factory", "random", "collective", "bookkeeping", "not floating", "within a vjp"];

// As the engine judges: within 4 floors in every step whose floor was measured.
function isAtFloor() {
  const floored = report.accuracy.filter((step) => step.floor && errorOf(step) > step.tolerance);
  return floored.length > 0 && floored.every((step) => errorOf(step) <= 4 * number(step.floor));
}

// Why a run without findings is no clean bill of health.
function doubtOf(coverage) {
  const sum = (counts) => Object.entries(counts).reduce((total, [why, count]) => total + (ROUTINE.includes(why) ? 0 : count), 0);
  if (report.harm.verdict === "harmful") return "the errors will harm the training";
  if (report.accuracy.some((step) => errorOf(step) === Infinity) || report.apis.some((row) => row.worst_error === "inf"))
    return "some errors are infinite";
  if (sum(coverage.skipped) + sum(coverage.failed) > coverage.checked) return "most calls were not checked";
  if (Object.keys(coverage.unseen).length || report.gaps.length || !report.complete) return "part of the run was not seen";
  if (report.accuracy.some((step) => errorOf(step) > step.tolerance) && !isAtFloor()) return "the error is beyond the tolerance";
  return report.accuracy.some((step) => step.lower_bound.length) ? "the errors are lower bounds" : "";
}

const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
const section = (id, title, ...parts) => html("section", { id }, html("h2", {}, title), parts.flat());
const worstOf = (rows) => rows.reduce((worst, row) => (errorOf(row) > errorOf(worst) ? row : worst), rows[0]);
const steps = [...report.accuracy].sort((a, b) => a.step - b.step);
const has = (field) => (row) => (row[field] ?? null) !== null;

// `lines` has a field of `steps`, a name and a colour for each. In a long run, a point is the worst of several steps.
function chartOfSteps(rows, lines) {
  const numbers = [...new Set(rows.map((row) => row.step))];
  const span = Math.ceil(numbers.length / 400);
  const labelOf = new Map(numbers.map((step, i) => [step, String(numbers[i - (i % span)])]));
  const labels = [...new Set(labelOf.values())];
  const series = lines.flatMap(([field, name, colour]) => {
    const worst = worstBy(rows.filter((row) => number(row[field]) > 0), (row) => labelOf.get(row.step), field);
    return worst.size ? [{ name, colour, values: labels.map((label) => worst.get(label)) }] : [];
  });
  return labels.length > 1 ? [chart(labels, series), span > 1 && html("p", { class: "faint" }, `Each point is the worst of ${span} checked steps.`)] : [];
}

function howWrong() {
  const worst = worstOf(steps);
  if (!worst) return report.headline ? html("p", { id: "accuracy" }, sentence(report.headline)) : "";
  const errors = [["the gradient", worst.gradient_error], [`the gradient of ${worst.parameter} alone`, worst.parameter ? worst.parameter_error : null],
    ["the output", worst.output_error], ["the loss", worst.loss_error]].filter(([, error]) => error !== null);
  return section("how-wrong", "How wrong is it?",
    html("p", { id: "accuracy" }, sentence(report.headline.split("; ")[0])),
    html("p", {}, `In step ${worst.step}, `, errors.map(([what, error]) => `${what} is ${error === "inf" ? "not finite" : `${percent(error)} off`}`).join(", "), "."),
    worst.lower_bound.length > 0 && html("p", { class: "medium" }, `It may be more, since the wide run could not follow ${worst.lower_bound.join(", ")}.`),
    chartOfSteps(steps, [["gradient_error", "gradient", "high"], ["parameter_error", "worst parameter", "medium"],
      ["output_error", "output", "low"], ["loss_error", "loss", "good"], ["floor", "floor", "note"]]));
}

function isItOrdinary() {
  if (!steps.length) return "";
  const [worst, floored] = [worstOf(steps), worstOf(steps.filter(has("floor")).filter((row) => errorOf(row) < Infinity))];
  const isBlamed = report.findings.some((each) => each.reached.some((what) => what === "gradient" || worst.gradient_error === null));
  const [colour, answer] = errorOf(worst) === Infinity ? ["high", "No. A result is NaN or infinite."]
    : isBlamed ? ["high", "No. A line adds more error than rounding explains."]
    : errorOf(worst) <= worst.tolerance ? ["good", `Yes. It is within ${percent(worst.tolerance)}, the tolerance of its dtype.`]
    : isAtFloor() ? ["good", "Yes. Rounding the inputs alone gives an error of that size."]
    : ["medium", `It is beyond ${percent(worst.tolerance)}, the tolerance of its dtype, but no line is at fault.`];
  return section("ordinary", "Is that ordinary?", html("p", { class: `answer ${colour}` }, answer),
    floored ? html("p", { id: "floor" }, `Step ${floored.step} is ${percent(errorOf(floored))} off, and its floor is ${percent(floored.floor)}. `,
      "The floor is how far the result moves when the inputs and weights are rounded once, so no code in that dtype can promise less. ",
      "An error of up to 4 times the floor is ordinary.") : "");
}

function doesItMatter() {
  if (!steps.length) return "";
  if (!report.harm.steps) return section("matters", "Does it matter?", html("p", {}, "That is forecast only for training steps, and this run had none."));
  const trend = chartOfSteps(steps.filter(has("bias")), [["gradient_error", "whole error", "low"], ["bias", "bias so far", "high"], ["lost_update", "lost update", "medium"]]);
  return section("matters", "Does it matter?",
    html("p", { id: "harm", class: `answer ${{ harmful: "high", harmless: "good" }[report.harm.verdict] ?? ""}` }, sentence(report.harm.reason)),
    html("p", { class: "faint" }, "Noise averages out over the steps. What harms is bias, which comes back in every step, and the part of the update that rounding drops."),
    report.harm.steps >= 8 ? trend : []);
}

function whichLine() {
  const explained = worstOf(steps.filter((row) => row.shares.length));
  if (!explained && !report.findings.length) return steps.length ? section("line", "Which line?", html("p", {}, "No line is at fault.")) : "";
  const heads = [["share", "of the error; 100% is all of it"], ["line", "in forward and backward together"],
    ["call", "the one that added the most"], ["module", "the innermost one that was running"]];
  return section("line", "Which line?", report.findings.length ? cards("findings", report.findings) : html("p", {}, "No line is at fault."),
    explained ? [html("p", {}, `Where the error of step ${explained.step} comes from:`), html("table", { id: "shares" },
      html("thead", {}, html("tr", {}, heads.map(([title, help]) => html("th", { class: "text", title: help }, title)))),
      html("tbody", {}, explained.shares.filter((site, i) => i === 0 || site.share >= 0.01).slice(0, 8).map((site) => html("tr", {},
        [percent(site.share), place(site), site.api, site.module].map((text) => html("td", { class: "text" }, text))))))] : "");
}

function whatToDo() {
  const [worst] = report.findings;
  const item = (...parts) => html("li", {}, parts);
  const rescue = () => item("Let ", html("code", {}, `freebench rescue ${worst?.step ? `--step ${worst.step} ` : ""}train.py`), " find and confirm the cheapest repair.");
  if (!worst) {
    if (!steps.length) return "";
    const { verdict, steps_needed: needed } = report.harm;
    return section("todo", "What to do", html("ul", {}, verdict === "harmful" ? rescue()
      : needed > 0 ? item(`Nothing so far. Check ${counted(needed, "more step")} for a forecast of harm.`)
      : item(doubtOf(report.coverage) ? "No line needs a change, as far as the run was checked." : "Nothing.")));
  }
  return section("todo", "What to do", html("ul", {},
    report.findings.slice(0, 3).map((each) => item(html("code", {}, place(each)), ": ", each.workaround || each.advice)),
    !worst.wide_run_shares_it && !worst.workaround && !report.agreement.verdict && worst.kind !== "quantization" && rescue(),
    item("If a finding is intended, add the comment ", html("code", {}, "# freebench: ignore"), " to your line.")));
}

function title() {
  const { findings, coverage } = report;
  let [colour, text] = coverage.checked ? ["good", "No findings"] : ["medium", "Nothing was checked"];
  const doubt = coverage.checked ? doubtOf(coverage) : "";
  if (doubt) [colour, text] = ["medium", `No findings, but ${doubt}`];
  if (report.handler === "record") text = coverage.checked ? "A record was made; freebench compare sets it beside another" : "Nothing was recorded";
  if (findings.length) [colour, text] = [findings[0].severity, `${counted(findings.length, "finding")}; the worst is at ${place(findings[0])}`];
  const { verdict: agreement, remarks } = report.agreement;
  if (agreement && !coverage.seen && !findings.length) colour = agreement === "unknown" ? "medium" : "good";
  if (agreement && !findings.length) text = { identical: "Identical", rounding: "The same but for rounding", isolated: "Isolated", unknown: "It cannot be told" }[agreement];
  return [html("h1", { class: colour }, text), remarks.map((remark) => html("p", {}, remark)),
    !report.complete && html("p", { class: "medium" }, "The run was interrupted or is still going. This is what it had saved."),
    report.warnings.map((warning) => html("p", { class: "medium" }, warning))];
}

function whatWasChecked() {
  const { coverage, sampling, agreement } = report;
  if (agreement.verdict && !coverage.seen) return "";  // two traces
  return section("coverage", "What was checked",
    html("p", {}, `${report.handler === "record" ? "Recorded" : "Checked"} ${brief(coverage.checked)} of ${counted(coverage.seen, "call")}`,
      !agreement.verdict && ` in ${counted(report.steps, "step")}`,
      ranks.length > 1 && ` on ${ranks.length} ranks`,
      coverage.twins_dropped > 0 && `; dropped ${counted(coverage.twins_dropped, "twin")} for lack of memory`, "."),
    reasons("Skipped: ", coverage.skipped),
    reasons("Not seen: ", coverage.unseen),
    sampling.budget > 0 && html("p", { class: "faint" }, `Within its budget it checked ${counted(sampling.full_steps, "step")} in full and `,
      `${brief(sampling.partial_steps)} at suspicious sites, for ${brief(100 * sampling.spent)}% more time.`),
    reasons("Failed: ", coverage.failed));
}

function card(finding) {
  const excerpt = report.excerpts[`${finding.file}:${finding.line}`] || [];
  const own = finding.stack.filter((frame) => !frame.file.includes("-packages/"));
  const stack = finding.stack.slice(Math.max(0, finding.stack.indexOf(own[0])));  // without a launcher's or a notebook's frames
  const way = finding.path.map((step) => `${step.role}: ${step.api} at ${place(step)}`);
  if (finding.reached.length) way.push(`reached: ${finding.reached.join(", ")}`);
  return html("details", finding === report.findings[0] ? { open: "" } : {},
    html("summary", {}, html("b", { class: finding.severity }, `${finding.kind} (${finding.severity})`), " ",
      html("code", {}, place(finding)), finding.layer !== "trace" && ` ${finding.api}`, finding.module && ` in ${finding.module}`,
      finding.modules.length > 1 && ` and ${counted(finding.modules.length - 1, "other module")}`,
      ranks.length > 1 && `, rank ${finding.rank}`),
    html("p", {}, finding.evidence),
    excerpt.length > 0 && html("pre", {}, excerpt.map(([line, text]) =>
      html("div", { class: line === finding.line ? "culprit" : "" }, `${String(line).padStart(4)}  ${text}`))),
    way.length > 0 && html("p", {}, way.join("  →  ")),
    finding.package && html("p", {}, `This line is in ${finding.package}`, own.length > 0 && `, which you call at ${place(own.at(-1))}`, "."),
    stack.length > 1 && html("p", { class: "faint" }, "Called by way of ", stack.map(place).join(" → ")),
    finding.modules.length > 1 && html("p", { class: "faint" }, "Modules: ", finding.modules.slice(0, 50).join(", ")),
    html("p", {}, html("b", {}, finding.advice)),
    finding.workaround && html("p", {}, html("b", {}, finding.workaround)),
    finding.layer !== "trace" && html("p", { class: "faint" }, `Error ${brief(finding.error)} (limit ${brief(finding.limit)}) in ${finding.dtype} `,
      `[${finding.shape.join(", ")}] under ${finding.layer}, ${counted(finding.count, "time")} from step ${finding.step}. ${finding.file}`),
    finding.reproducer && html("p", { class: "faint" }, "In this folder: ", html("code", {}, `${finding.reproducer.endsWith(".py") ? "python" : "freebench replay"} ${finding.reproducer}`)),
    finding.batch && html("p", { class: "faint" }, "The step's batch: ", html("code", {}, finding.batch)));
}

function cards(id, findings) {
  const holder = html("div", { id });
  const { more, show } = paged(holder, 20, card);
  const box = searchBox(`${holder.id}-filter`, findings, (f) => `${f.kind} ${f.severity} ${f.api} ${f.module} ${place(f)}`, show);
  return [findings.length > 5 && box, holder, more];
}

const COLUMNS = [
  ["api", "operator", "as PyTorch's dispatcher names it"], ["stage", "stage", "forward or backward"],
  ["dtype", "dtype", "the coarsest that the call computed in"], ["layer", "layer", "how the second run was made"],
  ...(ranks.length > 1 ? [["rank", "rank", "in the distributed job"]] : []),
  ["calls", "calls", "of this operator in this stage, in any dtype"], ["checked", "checked", "calls that ran a second time"],
  ["flagged", "flagged", "calls that count towards a finding"], ["median_error", "median", "relative error of the middle call"],
  ["p99_error", "99%", "relative error that 99% of the calls stay within"], ["worst_error", "worst", "largest relative error of any call"],
  ["amplification", "amplifies", "the most by which it multiplied the error that came in"],
  ["bias", "bias", "mean signed error; negative where results are too small"],
  ["overflow", "overflow", "its largest value, as a share of the largest that the dtype holds"],
  ["underflow", "underflow", "the largest share of values below the dtype's normal range"],
];

function apiTable() {
  if (report.apis.some((row) => row.layer === "trace")) return [];  // two traces name no calls
  const isText = (key) => ["api", "stage", "dtype", "layer"].includes(key);
  const body = html("tbody");
  const { more, show } = paged(body, 25, (row) => html("tr", { class: row.flagged ? "high" : "" },
    COLUMNS.map(([key]) => html("td", { class: isText(key) ? "text" : "" }, isText(key) ? row[key] : brief(row[key])))));
  let [rows, by, direction] = [report.apis, "flagged", -1];
  const order = (key, a, b) => (number(a[key]) > number(b[key])) - (number(a[key]) < number(b[key]));
  const heads = COLUMNS.map(([key, title, help]) => {
    const button = html("button", { title: help }, title);
    button.onclick = () => {
      [by, direction] = [key, by === key ? -direction : isText(key) ? 1 : -1];
      redraw(rows);
    };
    return html("th", { class: isText(key) ? "text" : "" }, button);
  });
  function redraw(chosen) {
    rows = chosen;
    const sorted = direction < 0 ? "descending" : "ascending";
    heads.forEach((head, i) => head.setAttribute("aria-sort", COLUMNS[i][0] === by ? sorted : "none"));
    show([...rows].sort((a, b) => direction * order(by, a, b) || order("worst_error", b, a)));
  }
  const box = searchBox("apis-filter", rows, (row) => `${row.api} ${row.stage} ${row.dtype} ${row.layer}`, redraw);
  const table = html("table", { id: "apis" }, html("thead", {}, html("tr", {}, heads)), body);
  return [html("h2", {}, "Operators"), box, html("div", { class: "scroll" }, table), more,
    html("p", { class: "faint" }, COLUMNS.map(([, title, help]) => [html("b", {}, title), `: ${help}. `]))];
}

// The largest `field` among the rows that share a key, in the order in which the keys first occur.
function worstBy(rows, keyOf, field) {
  const worst = new Map();
  for (const row of rows) worst.set(keyOf(row), Math.max(worst.get(keyOf(row)) ?? 0, number(row[field])));
  return worst;
}

function depth() {
  const named = report.modules.filter((row) => row.module);
  const labels = [...new Set(named.map((row) => row.module))];
  const series = [["forward", "low"], ["backward", "medium"]].map(([stage, colour]) => {
    const worst = worstBy(named.filter((row) => row.stage === stage), (row) => row.module, "worst_error");
    return { name: `worst in ${stage}`, colour, values: labels.map((label) => worst.get(label)) };
  });
  return labels.length > 1 ? [html("h2", {}, "Error along the model"), chart(labels, series)] : [];
}

function overSteps() {
  // What follows the last optimizer step is no step, unless it has an output of its own.
  const last = Math.max(report.steps - 1, report.accuracy.at(-1)?.step ?? 0);
  const rows = report.timeline.filter((row) => row.checked > 0 && row.first_step <= last).sort((a, b) => a.first_step - b.first_step);
  const [worst, median] = ["worst_error", "median_error"].map((field) => worstBy(rows, (row) => String(row.first_step), field));
  const series = [{ name: "worst", colour: "high", values: [...worst.values()] }, { name: "median", colour: "low", values: [...median.values()] }];
  return worst.size > 1 ? [html("h2", {}, "Error of single calls over the steps"), chart([...worst.keys()], series)] : [];
}

// A cell is marked where its rank's error is over 8 times that of the middle rank. Those ranks and rows come first.
function byRank() {
  if (ranks.length < 2) return [];
  const name = (row) => `${row.api} ${row.stage}`;
  const worst = worstBy(report.apis, (row) => `${name(row)} ${row.rank}`, "worst_error");
  const rows = [...new Set(report.apis.map(name))].map((api) => {
    const errors = new Map(ranks.map((rank) => [rank, worst.get(`${api} ${rank}`)]));
    const known = [...errors.values()].filter((error) => error !== undefined).sort((a, b) => a - b);
    const middle = known[Math.floor((known.length - 1) / 2)];
    return { api, errors, odd: ranks.filter((rank) => errors.get(rank) > 8 * middle) };
  }).sort((a, b) => b.odd.length - a.odd.length);
  const shown = [...new Set([...rows.flatMap((row) => row.odd), ...ranks])].slice(0, 16).sort((a, b) => a - b);
  const body = html("tbody");
  const { more, show } = paged(body, 15, ({ api, errors, odd }) => html("tr", {}, html("td", { class: "text" }, api),
    shown.map((rank) => html("td", { class: odd.includes(rank) ? "high" : "" }, errors.get(rank) === undefined ? "" : brief(errors.get(rank))))));
  show(rows);
  const head = html("tr", {}, html("th", { class: "text" }, "worst error"), shown.map((rank) => html("th", {}, `rank ${rank}`)));
  return [html("h2", {}, "Ranks"), html("div", { class: "scroll" }, html("table", { id: "ranks" }, html("thead", {}, head), body)), more];
}

fill(document.querySelector("main"), {},
  [title(), howWrong(), isItOrdinary(), doesItMatter(), whichLine(), whatToDo(), whatWasChecked(), byRank(), apiTable(), depth(), overSteps(),
    report.notes.length > 0 && section("about-notes", "Notes: large errors that are no fault, or that were accepted", cards("notes", report.notes))]);
