// The tree of threads. A thread comes after its parent in the data.

{
  const MAX_INDENT = 20;
  const MAX_OPEN_CHILDREN = 50;
  const threads = data.threads.map(thread => ({ ...thread, children: [], familyCpu: thread.parts[0] }));
  const mostCpu = threads.reduce((most, thread) => Math.max(most, thread.parts[0]), 1);
  const roots = [];
  for (const thread of threads.toReversed()) {
    const parent = threads[thread.parent];
    (parent?.children ?? roots).push(thread);
    if (parent) parent.familyCpu += thread.familyCpu;
    thread.isOpen = thread.children.length <= MAX_OPEN_CHILDREN;
  }

  const name = (_, thread) => {
    const fork = styled("fork", `margin-left: ${16 * Math.min(thread.depth, MAX_INDENT)}px`);
    fork.textContent = !thread.children.length ? "" : thread.isOpen ? "▾" : "▸";
    const remarks = [thread.ended && "ended", thread.children.length && `started ${count(thread.children.length)}`];
    return element("span", { title: thread.name }, fork, thread.name, " ", soft(remarks.filter(Boolean).join(", ")));
  };
  const columns = [
    { title: "CPU", value: thread => thread.parts[0], show: ns => meter(time(ns), ns / mostCpu) },
    { title: "Locks", value: thread => thread.parts[2] || null, show: time },
    { title: "Where its time went", value: thread => thread.parts, show: partsBar },
    { title: "Tid", value: thread => thread.tid },
    { title: "Thread", value: thread => thread.name, show: name, isText: true },
    { title: "Started in", value: thread => thread.starter, show: methodLink, isText: true },
  ];

  const list = () => {
    const [rows, pending] = [[], []];
    const queue = (some, depth) => some.sort((a, b) => a.familyCpu - b.familyCpu).forEach(thread => pending.push(Object.assign(thread, { depth })));
    for (queue(roots, 0); pending.length; ) {
      const thread = pending.pop();
      rows.push(thread);
      if (thread.isOpen) queue(thread.children, thread.depth + 1);
    }
    const onChoose = thread => {
      thread.isOpen = !thread.isOpen;
      if (thread.children.length) list();
    };
    byId("thread-list").replaceChildren(rows.length ? table(columns, rows, { onChoose }) : blank("No thread was seen."));
  };
  list();
  byId("thread-legend").append(...PARTS.map((title, part) => element("span", {}, swatch(`var(--part${part})`), title)));
}
