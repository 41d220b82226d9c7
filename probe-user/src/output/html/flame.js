// The flame graph, with callers above their callees. Only what is in sight and wide enough is drawn.

const flame = (() => {
  const ROW = 19;
  const MIN_PIXELS = 0.4;
  const [canvas, scroller, search] = ["flame-canvas", "flame-scroll", "search"].map(byId);
  let graph, zoomed = 0, matches = null, path = null, boxes = [];

  // Adds each frame's parent, its left edge, and the index that follows its last descendant.
  function layOut(graph) {
    const size = graph.depths.length;
    const [parents, ends, lefts] = [new Int32Array(size), new Int32Array(size).fill(size), new Float64Array(size)];
    const [open, used] = [[0], new Float64Array(size)];
    for (let frame = 1; frame < size; frame++) {
      while (open.length > graph.depths[frame]) ends[open.pop()] = frame;
      const parent = parents[frame] = open.at(-1);
      lefts[frame] = lefts[parent] + used[parent];
      used[parent] += graph.totals[frame];
      open.push(frame);
    }
    return Object.assign(graph, { parents, ends, lefts, used });
  }

  const amount = value => (graph.unit === "bytes" ? bytes : time)(value);
  const own = frame => Math.max(0, graph.totals[frame] - graph.used[frame]);
  const name = frame => (frame === 0 ? rootName() : data.labels[graph.labels[frame]]);
  const rootName = () => (graph.title === "CPU" && data.summary.source !== "sample" ? "All traced calls" : "All threads");

  function place() {
    const scale = canvas.clientWidth / graph.totals[zoomed];
    boxes = [];
    for (let frame = zoomed; frame !== 0; ) boxes.push([frame = graph.parents[frame], 0, canvas.clientWidth]);
    for (let frame = zoomed; frame < graph.ends[zoomed]; ) {
      const width = graph.totals[frame] * scale;
      if (width >= MIN_PIXELS) boxes.push([frame, (graph.lefts[frame] - graph.lefts[zoomed]) * scale, width]);
      frame = width >= MIN_PIXELS ? frame + 1 : graph.ends[frame];
    }
    const depth = boxes.reduce((deepest, [frame]) => Math.max(deepest, graph.depths[frame]), 0);
    byId("flame-height").style.height = `${(depth + 1) * ROW + 8}px`;
    byId("reset").hidden = zoomed === 0;
    draw();
  }

  function caption(brush, frame, room) {
    const [head, tail] = frame === 0 ? ["", name(0)] : splitName(graph.labels[frame]);
    const width = text => brush.measureText(text).width;
    const whole = [head + tail, tail].find(text => width(text) <= room);
    return whole ?? `${tail.slice(0, Math.max(0, Math.floor(tail.length * room / width(tail)) - 2))}…`;
  }

  function draw() {
    const height = Math.min(scroller.clientHeight, byId("flame-height").offsetHeight);
    const [brush, text] = [brushFor(canvas, height), themed("text")];
    for (const [frame, left, width] of boxes) {
      const [top, label] = [graph.depths[frame] * ROW - scroller.scrollTop, graph.labels[frame]];
      if (top < -ROW || top > height) continue;
      const isMatch = frame !== 0 && matches?.[label];
      const isFaint = !isMatch && (matches || (path ? !path.has(frame) : frame < zoomed));
      brush.globalAlpha = isFaint ? 0.35 : 1;
      brush.fillStyle = isMatch ? "#f08ad8" : frame === 0 ? kindColour(4) : kindColour(kindOf(label), (label * 0.618) % 1 - 0.5);
      brush.fillRect(left, top, width > 2 ? width - 1 : width, ROW - 1);
      if (width < 34) continue;
      brush.globalAlpha = isFaint ? 0.7 : 1;
      brush.fillStyle = isFaint ? text : "#161b24";
      brush.fillText(caption(brush, frame, width - 9), left + 4, top + ROW / 2, width - 7);
    }
  }

  function frameAt({ offsetX, offsetY }) {
    const depth = Math.floor((offsetY + scroller.scrollTop) / ROW);
    return boxes.find(([frame, left, width]) => graph.depths[frame] === depth && offsetX >= left && offsetX < left + width)?.[0];
  }

  function details(frame) {
    const [total, counted] = [graph.totals[frame], graph.counts[frame]];
    const things = { CPU: "calls", Allocations: "objects" }[graph.title] ?? "waits";
    const isExact = things === "calls" && !data.methods[graph.labels[frame]]?.[2];
    return [
      name(frame),
      `${amount(total)}, ${percent(total, graph.totals[0])} of all; ${amount(own(frame))} ${graph.floor ? "outside the frames below" : "of its own"}`,
      counted > 0 && `${calls(counted, isExact)} ${things}`,
    ];
  }

  function zoom(frame) {
    zoomed = frame;
    place();
    const top = graph.depths[frame] * ROW;
    if (top < scroller.scrollTop || top > scroller.scrollTop + scroller.clientHeight - 4 * ROW) scroller.scrollTop = top - 3 * ROW;
    if (frame !== 0 && isMethod(graph.labels[frame])) methods.open(graph.labels[frame]);
  }

  function find() {
    matches = search.value.trim() ? data.labels.map(matcher(search.value)) : null;
    let total = 0;
    for (let frame = 1; matches && frame < graph.depths.length; ) {
      const isMatch = matches[graph.labels[frame]];
      total += isMatch ? graph.totals[frame] : 0;
      frame = isMatch ? graph.ends[frame] : frame + 1;
    }
    byId("matched").textContent = !matches ? "" : total ? `${amount(total)}, ${percent(total, graph.totals[0])}` : "No match";
    draw();
  }

  // From the frame that is zoomed to, into the widest callee for as long as that outweighs the frame's own share.
  function hottestPath() {
    let last = zoomed;
    while (graph.ends[last] > last + 1 && (last === zoomed || graph.totals[last + 1] >= own(last))) last++;
    const frames = [];
    for (let frame = last; frame !== 0; frame = graph.parents[frame]) frames.unshift(frame);
    return frames;
  }

  function showPath(isWanted) {
    const frames = isWanted ? hottestPath() : [];
    path = frames.length ? new Set([0, ...frames]) : null;
    byId("hottest").ariaPressed = String(!!path);
    byId("path").hidden = !path;
    if (!path) return place();
    const whole = graph.totals[0];
    const columns = [
      { title: "Share", value: frame => graph.totals[frame], show: total => meter(percent(total, whole), total / whole) },
      { title: graph.title, value: frame => graph.totals[frame], show: amount },
      { title: "Hottest path, innermost first", value: frame => graph.labels[frame], show: methodName, isText: true },
    ];
    byId("path").replaceChildren(table(columns, frames.toReversed(), { onChoose: zoom }));
    place();
    scroller.scrollTop = (frames.length + 2 - Math.floor(scroller.clientHeight / ROW)) * ROW;
  }

  function choose(chosen) {
    [graph, zoomed] = [chosen.parents ? chosen : layOut(chosen), 0];
    buttons.forEach((button, index) => button.ariaPressed = String(data.graphs[index] === graph));
    scroller.hidden = graph.totals[0] === 0;
    const reason = graph.obstacle ?? "none was seen in this run";
    Object.assign(byId("flame-blank"), { hidden: !scroller.hidden, textContent: `${graph.title}: ${reason}.` });
    byId("flame-hint").textContent =
      `${graph.floor ? `Frames up to ${amount(graph.floor)} are left out. ` : ""}Callers are above callees. Click to zoom, Esc to reset.`;
    scroller.scrollTop = 0;
    showPath(!!path);
    find();
  }

  const buttons = data.graphs.map(graph => element("button", { onclick: () => choose(graph) }, graph.title));
  byId("measures").append(...buttons);
  byId("flame-legend").append(...KINDS.map(([title], kind) => element("span", {}, swatch(kindColour(kind)), title)));
  byId("hottest").onclick = () => showPath(!path);
  byId("reset").onclick = () => zoom(0);
  search.oninput = find;
  scroller.onscroll = draw;
  canvas.onmouseleave = event => showTip(event, null);
  canvas.onmousemove = event => {
    const frame = frameAt(event);
    canvas.style.cursor = frame === undefined ? "" : "pointer";
    showTip(event, frame !== undefined && details(frame));
  };
  canvas.onclick = event => frameAt(event) !== undefined && zoom(frameAt(event));
  addEventListener("keydown", event => {
    if (event.target.tagName === "INPUT") return;
    if (event.key === "Escape") zoom(0);
    if (event.key === "/") { event.preventDefault(); search.focus(); }
  });
  choose(data.graphs[0]);
  // The box is as high as the deepest graph needs, within limits.
  const deepest = data.graphs.reduce((most, { depths }) => depths.reduce((a, b) => Math.max(a, b), most), 0);
  scroller.style.height = `${Math.min(Math.max((deepest + 1) * ROW + 8, 160), Math.max(440, innerHeight * 0.5))}px`;
  keepDrawn(scroller, place);

  return { highlight(text) { search.value = text; find(); } };
})();
