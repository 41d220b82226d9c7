// CPU use, pauses and slow calls over time, and a list of the events in sight.

{
  const [GUTTER, MARGIN, LANE, GAP, AXIS, REACH] = [96, 14, 38, 8, 22, 5];
  const canvas = byId("timeline-canvas");
  const whole = [data.steps[0]?.[0] ?? 0, Math.max(1, data.steps.at(-1)?.[1] ?? 1)];
  const steps = data.steps.map(([start, end, cpu]) => ({ start, ns: end - start, cores: cpu / (end - start) }));
  const lanes = [
    { title: "CPU", items: steps, part: 0, size: step => step.cores, show: cores => `${cores.toFixed(2)} cores` },
    { title: "Pauses", items: data.pauses, part: 3, size: pause => pause.ns, show: time },
    { title: "Slow calls", items: data.slow_calls, part: 2, size: call => call.ns, show: time },
  ].filter(lane => lane.items);
  let span = whole, drag = null;

  const width = () => canvas.clientWidth - GUTTER - MARGIN;
  const toX = ns => GUTTER + Math.min(1, Math.max(0, (ns - span[0]) / (span[1] - span[0]))) * width();
  const toNs = x => span[0] + Math.min(1, Math.max(0, (x - GUTTER) / width())) * (span[1] - span[0]);
  const isInSight = item => item.start <= span[1] && item.start + item.ns >= span[0];
  const threadName = id => data.threads[id].name;

  const drawLane = (brush, lane, top) => {
    const items = lane.items.filter(isInSight);
    const greatest = items.reduce((most, item) => Math.max(most, lane.size(item)), 0);
    brush.fillStyle = themed("text");
    brush.fillText(lane.title, MARGIN, top + 11);
    brush.fillStyle = themed("soft");
    brush.fillText(items.length ? `≤ ${lane.show(greatest)}` : "none", MARGIN, top + 27, GUTTER - MARGIN - 4);
    brush.fillStyle = themed("line");
    brush.fillRect(GUTTER, top + LANE, width(), 1);
    brush.fillStyle = themed(`part${lane.part}`);
    brush.globalAlpha = lane.items === data.pauses ? 1 : 0.7;
    for (const item of items) {
      const [left, height] = [toX(item.start), Math.max(2, LANE * lane.size(item) / greatest || 0)];
      const length = toX(item.start + item.ns) - left;
      brush.fillRect(left, top + LANE - height, length > 6 ? length - 1 : Math.max(2, length), height);
    }
    brush.globalAlpha = 1;
  };

  const drawAxis = (brush, top) => {
    const least = (span[1] - span[0]) * 90 / Math.max(90, width());
    const step = [1, 2, 5, 10].map(digit => digit * 10 ** Math.floor(Math.log10(least))).find(step => step >= least);
    brush.fillStyle = themed("soft");
    for (let tick = Math.ceil(span[0] / step); tick * step <= span[1]; tick++) {
      brush.fillRect(toX(tick * step), top, 1, 5);
      const text = `${+(tick * step / 1e9).toFixed(6)} s`;
      if (toX(tick * step) + brush.measureText(text).width < canvas.clientWidth) brush.fillText(text, toX(tick * step), top + 14);
    }
  };

  const draw = () => {
    const height = lanes.length * (LANE + GAP);
    const brush = brushFor(canvas, height + AXIS + 2);
    lanes.forEach((lane, index) => drawLane(brush, lane, GAP + index * (LANE + GAP)));
    drawAxis(brush, height);
    if (!drag) return;
    [brush.fillStyle, brush.globalAlpha] = [themed("accent"), 0.2];
    brush.fillRect(drag[0], 0, drag[1] - drag[0], height);
  };

  // Events are sorted with the longest first.
  const itemAt = ({ offsetX, offsetY }) => {
    const lane = lanes[Math.floor(offsetY / (LANE + GAP))];
    const reach = lane?.items === steps ? 0 : REACH;
    return lane?.items.find(item => isInSight(item) && toX(item.start) - reach <= offsetX && offsetX <= toX(item.start + item.ns) + reach);
  };

  const describe = item => {
    const when = `${time(item.ns)} at ${moment(item.start)}`;
    if ("cores" in item) return [`${item.cores.toFixed(2)} cores`, when];
    if (item.parts) return [data.labels[item.method], `${when}, on ${threadName(item.thread)}`, item.running && "It had not returned.", item.threw && "It threw."];
    return [item.name, when, item.sync !== null && `${time(item.sync)} to stop the threads`, item.last !== null && `The last to stop: ${threadName(item.last)}`];
  };

  const open = item => {
    const [title, ...facts] = describe(item).filter(Boolean);
    const share = ns => meter(time(ns), ns / item.ns);
    const parts = [{ title: "Time", value: part => item.parts[part], show: share }, { title: "Part", value: part => PARTS[part], isText: true }];
    const activities = [
      { title: "Time", value: ([ns]) => ns, show: share },
      { title: "Doing", value: ([, what, , holder]) => what + (holder === null ? "" : `, held by ${threadName(holder)}`), show: title => element("span", { title }, title), isText: true },
      { title: "In", value: ([, , method]) => method, show: methodLink, isText: true },
    ];
    const tables = item.parts ? [table(parts, [...PARTS.keys()].filter(part => item.parts[part])), table(activities, item.activities)] : [];
    byId("event").replaceChildren(element("h3", {}, title), ...facts.map(fact => soft(fact, "p")), ...tables);
    [byId("event").hidden, byId("events").open] = [false, true];
  };

  const columns = [
    { title: "Length", value: item => item.ns, show: time },
    { title: "At", value: item => item.start, show: moment },
    { title: "Pause or slow call", value: item => item.name ?? data.labels[item.method], isText: true,
      show: (name, item) => (item.parts ? methodName(item.method) : element("span", {}, swatch("var(--part3)"), name)) },
    { title: "Thread", value: item => (item.parts ? threadName(item.thread) : null), isText: true },
    { title: "Where its time went", value: item => (item.parts ? item.parts[0] / item.ns : null), show: (_, item) => partsBar(item.parts) },
  ];
  const events = [data.pauses ?? [], data.slow_calls ?? []].flat();

  const zoom = to => {
    span = to;
    byId("timeline-reset").hidden = span === whole;
    byId("event-list").replaceChildren(table(columns, events.filter(isInSight), { sortBy: "Length", onChoose: open }));
    draw();
  };

  canvas.onpointerdown = event => {
    drag = [event.offsetX, event.offsetX];
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = event => {
    const item = !drag && itemAt(event);
    showTip(event, item && describe(item));
    if (drag) { drag[1] = event.offsetX; draw(); }
  };
  canvas.onpointerup = event => {
    const [from, to] = (drag ?? [0, 0]).sort((a, b) => a - b);
    drag = null;
    if (to - from > REACH && toNs(to) - toNs(from) > 1e4) return zoom([toNs(from), toNs(to)]);
    const item = itemAt(event);
    if (item && !("cores" in item)) open(item);
    draw();
  };
  canvas.onpointercancel = () => { drag = null; draw(); };
  canvas.onpointerleave = event => showTip(event, null);
  byId("timeline-reset").onclick = () => zoom(whole);
  byId("events").hidden = !events.length;
  const omitted = [[data.pauses, data.summary.pauses, "pauses"], [data.slow_calls, data.summary.slow_calls, "slow calls"]]
    .filter(([kept, all]) => kept && kept.length < all)
    .map(([kept, all, what]) => `The longest ${count(kept.length)} of ${count(all)} ${what}. `);
  byId("timeline-hint").textContent = `${omitted.join("")}Drag to zoom, click for details.`;
  zoom(whole);
  keepDrawn(byId("timeline"), draw);
}
