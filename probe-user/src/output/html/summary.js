// The heading, the notes, and how to read the page.

{
  const run = data.summary;
  // The main class or jar is the first argument that is no option, nor the value of one.
  const words = run.command.split(" ");
  const takesValue = word => /^(-cp|-classpath|-p|--(class-path|module-path|add-[a-z]+|patch-module))$/.test(word);
  const program = words.find((word, index) => word && !word.startsWith("-") && !takesValue(words[index - 1]));
  document.title = byId("title").textContent = program?.split("/").at(-1) || `JVM ${run.pid}`;
  document.title += " · jvmprobe";

  const started = new Date(run.started_ms).toISOString().replace("T", " ").slice(0, 19);
  const source = { sample: "sampled", usdt: "every call counted", weave: "traced calls counted" }[run.source];
  const facts = [`JVM ${run.pid}`, run.version && `JDK ${run.version}`, `${started} UTC`, source];
  Object.assign(byId("subtitle"), { textContent: facts.filter(Boolean).join(" · "), title: run.command });

  const figures = [
    ["Duration", time(run.duration_ns)],
    ["CPU", `${(run.cpu_ns / run.duration_ns || 0).toFixed(2)} cores`],
    run.source === "sample" ? ["Samples", count(run.samples)] : ["Calls", count(run.calls)],
    ["Threads", count(data.threads.length)],
    data.locks.length && ["Lock waits", time(sum(data.locks.map(lock => lock.ns)))],
    data.pauses && ["Paused", time(run.paused_ns)],
    data.slow_calls && ["Slow calls", count(run.slow_calls)],
    run.cost !== null && ["Tracing cost", percent(run.cost, 1)],
  ];
  byId("figures").append(...figures.filter(Boolean).map(([title, value]) => element("div", {}, element("dt", {}, title), element("dd", {}, value))));
  for (const note of run.notes) byId("notes").append(element("p", { className: "note" }, note));

  const legend = {
    sample: "CPU is sampled, and ± is its 95% interval.",
    usdt: "Calls are exact unless marked ~. CPU is measured, less the cost of the probes; for very short methods it is sampled.",
    weave: "Calls are exact unless marked ~; a method without them is not traced. Between traced methods, a caller is the nearest traced one. CPU is sampled, and ± is its 95% interval.",
  }[run.source];
  const lost = run.lost.map(([number, what]) => `${count(number)} ${what}`).join("; ");
  const closing = [`${legend} Total CPU includes callees.`, lost ? `Lost: ${lost}.` : "Nothing was lost.", `java ${run.command}`, `Made by jvmprobe ${run.jvmprobe}.`];
  byId("closing").append(...closing.map(text => element("p", { style: "overflow-wrap: anywhere" }, text)));
  document.body.dataset.ready = "true";
}
