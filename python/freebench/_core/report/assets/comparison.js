const data = JSON.parse(document.getElementById("report").textContent);

function card(event) {
  return html("details", event === data.events[0] ? { open: "" } : {},
    html("summary", {}, html("b", { class: event.kind === "slight" ? "low" : "high" }, event.kind), " ", html("code", {}, event.call),
      event.module && ` in ${event.module}`, `, step ${event.step}, rank ${event.rank}`),
    html("p", {}, event.sentence, event.other_call !== event.call && ` B has ${event.other_call} in its place.`,
      event.after && ` Just before it is ${event.after}.`),
    html("p", { class: "faint" }, event.where));
}

function events() {
  if (!data.events.length) return [];
  const holder = html("div", { id: "events" });
  const { more, show } = paged(holder, 20, card);
  const box = searchBox("events-filter", data.events, (event) => `${event.call} ${event.module} rank ${event.rank}`, show);
  return [html("h2", {}, "Where a difference is new"), data.events.length > 5 && box, holder, more];
}

const series = [["inputs", "low"], ["outputs", "high"]].map(([name, colour]) =>
  ({ name, colour, values: data.curve.map((point) => number(point[name])) }));

fill(document.querySelector("main"), {}, [
  html("h1", { class: data.events.length ? "high" : data.verdict === "no difference" ? "good" : "medium" },
    data.verdict[0].toUpperCase() + data.verdict.slice(1)),
  html("p", {}, "A is ", html("code", {}, data.paths[0]), ", and B, the reference, is ", html("code", {}, data.paths[1]), "."),
  reasons("Calls: ", data.calls),
  reasons("Tensors: ", data.results),
  data.warnings.map((warning) => html("p", { class: "medium" }, warning)),
  html("h2", {}, "Relative error along the run"),
  chart(data.curve.map((point) => point.label), series),
  events(),
  html("p", { class: "faint" }, "comparison.csv has a row for every tensor."),
]);
