// The table of methods, one method's callers and callees, and the locks.

const methods = (() => {
  const all = data.methods
    .map(([, calls, isPartial, self, total, margin, wall, throws, source], id) => ({ id, calls, isPartial, self, total, margin, wall, throws, source }));
  const listed = all.filter(method => method.self !== null);
  const whole = sum(listed.map(method => method.self));
  const costliest = (some, key) => some.reduce((best, method) => (method[key] > best[key] ? method : best), some[0]);
  const timeColumn = (title, key) => {
    const most = costliest(listed, key)?.[key];
    return { title, value: method => method[key], show: ns => meter(time(ns), ns / most) };
  };
  const columns = [
    { title: "Share", value: method => method.self, show: ns => percent(ns, whole) },
    timeColumn("Self CPU", "self"),
    timeColumn("Total CPU", "total"),
    { title: "Calls", value: method => method.calls, show: (value, method) => calls(value, !method.isPartial) },
    { title: "Threw", value: method => method.throws, show: count },
    { title: "Wall", value: method => method.wall, show: time },
    ...["p50", "p99"].map((title, index) => ({ title, value: method => data.latencies[method.id]?.[index] ?? null, show: time })),
    { title: "Method", value: method => data.labels[method.id], show: (_, method) => methodName(method.id), isText: true },
  ];
  let order = { sortBy: "Self CPU" }, opened = null;

  function list() {
    const matches = matcher(byId("method-search").value);
    const rows = listed.filter(method => matches(data.labels[method.id]));
    const options = { ...order, onSort: chosen => order = chosen, onChoose: ({ id }) => open(id), isChosen: ({ id }) => id === opened };
    byId("method-list").replaceChildren(rows.length ? table(columns, rows, options) : blank("No method to show."));
    byId("method-count").textContent = (rows.length < listed.length ? `${count(rows.length)} of ` : "") + count(listed.length);
  }

  // `side` is where an edge has the other method.
  function neighbours(title, edges, side, total) {
    const name = (_, edge) => (edge[side] === null ? soft("(no known caller)") : methodName(edge[side]));
    const columns = [
      { title: "CPU", value: edge => edge[3], show: ns => meter(time(ns), ns / total) },
      { title: "Calls", value: edge => edge[2], show: (value, edge) => calls(value, edge[4]) },
      { title, value: edge => data.labels[edge[side]] ?? "", show: name, isText: true },
    ];
    const onChoose = edge => edge[side] !== null && open(edge[side]);
    const made = edges.length ? table(columns, edges, { sortBy: "CPU", onChoose }) : soft(`No ${title.toLowerCase()} were seen.`, "p");
    return Object.assign(made, { id: title.toLowerCase() });
  }

  function open(id) {
    const method = all[opened = id];
    const facts = [
      method.source,
      method.total !== null && `${time(method.total)} ± ${time(method.margin)}, ${percent(method.total, whole)} of the CPU time`,
      method.calls !== null && `${calls(method.calls, !method.isPartial)} calls`,
    ];
    const locate = onActivate(element("span", { className: "link" }, "Find in the flame graph"), () => {
      flame.highlight(data.labels[id]);
      byId("flame").scrollIntoView();
    });
    byId("method").replaceChildren(
      element("h3", {}, data.labels[id]),
      element("p", { className: "soft" }, facts.filter(Boolean).map(fact => `${fact} · `).join(""), locate),
      neighbours("Callers", data.edges.filter(edge => edge[1] === id), 0, method.total),
      neighbours("Callees", data.edges.filter(edge => edge[0] === id), 1, method.total),
    );
    byId("method").scrollTop = 0;
    for (const row of byId("method-list").querySelectorAll("tbody tr")) {
      row.classList.toggle("chosen", row.lastChild.firstChild.title === data.labels[id]);
    }
  }

  const focused = costliest(data.focus.map(id => all[id]), "total");
  const first = focused ?? costliest(listed.filter(({ id }) => kindOf(id) === 0), "self") ?? costliest(listed, "self");
  byId("method-search").oninput = list;
  list();
  if (first) open(first.id);
  if (focused) flame.highlight(data.labels[focused.id]);

  return { open, reveal(id) { open(id); byId("methods").scrollIntoView(); } };
})();

{
  const whole = sum(data.locks.map(lock => lock.ns));
  const method = (title, key) => ({ title, value: lock => data.labels[lock[key]] ?? null, show: (_, lock) => methodLink(lock[key]), isText: true });
  const columns = [
    { title: "Waited", value: lock => lock.ns, show: (ns, lock) => meter((lock.estimate ? "~" : "") + time(ns), ns / whole) },
    { title: "Waits", value: lock => lock.count, show: (value, lock) => calls(value, !lock.estimate) },
    { title: "Longest", value: lock => lock.longest || null, show: time },
    { title: "Lock", value: lock => lock.lock, show: title => element("span", { title }, title), isText: true },
    method("Waiter", "waiter"),
    method("Holder", "holder"),
  ];
  byId("locks").hidden = !data.locks.length;
  byId("lock-list").append(table(columns, data.locks, { sortBy: "Waited" }));
}
