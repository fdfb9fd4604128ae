// Whatever the server says goes into the page as a text node, never as markup.

const PERIOD_MS = 500;
const TIMEOUT_MS = 5000;
// The busiest come first, and `rouse ps` has the rest.
const MAX_MODELS = 200;
const TIERS = ["waking", "serving", "parked", "cached", "remote"];
const PHASES = ["worker_start", "fetch", "load"];

const root = location.pathname.replace(/\/ui\/*$/, "");
const find = (id) => document.getElementById(id);
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const shown = new Map();
let key = "";

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

// What has not changed is left alone, so that text can be selected.
function fill(id, nodes, emptiness) {
  const markup = nodes.map((node) => node.outerHTML).join("");
  if (shown.get(id) === markup) return;
  shown.set(id, markup);
  const note = find(id).tagName === "TBODY" ? row(element("td", "faint", emptiness)) : element("p", "faint", emptiness);
  find(id).replaceChildren(...(nodes.length ? nodes : [note]));
}

const row = (...cells) => element("tr", "", ...cells);
const number = (value) => element("td", "number", value);
const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.ceil(bytes / 2 ** 20)} MiB`);

function time(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

function segment(className, share, title, label = "") {
  const node = Object.assign(element("span", className, label), { title });
  node.style.width = `${100 * share}%`;
  return node;
}

function figure(value, label) {
  return element("div", "", element("strong", "", value), element("span", "faint", label));
}

function saved({ seconds, used, always_on: always }) {
  if (!always.device_seconds) return [];
  const share = Math.round(100 * (1 - used.device_seconds / always.device_seconds));
  const against = `${time(used.device_seconds)} of devices, against ${time(always.device_seconds)} always on`;
  const cost = figure((always.cost - used.cost).toFixed(2), `cost saved in ${time(seconds)}, of ${always.cost.toFixed(2)}`);
  return [figure(`${share}% saved`, against), ...(always.cost ? [cost] : [])];
}

function device({ id, device: name, memory, host_memory: host, models }) {
  const part = ({ name, state, bytes }) => segment(state, bytes / memory.limit_bytes, `${name}: ${state}, ${size(bytes)}`, name);
  const resting = models.filter((model) => !model.bytes).map((model) => `${model.name} (${model.state})`);
  const title = element("span", "", `${id} `, element("span", "faint", name ?? "starting"));
  const used = element("span", "faint", `${size(memory.used_bytes)} of ${size(memory.limit_bytes)}`);
  const bar = element("div", "bar", ...models.filter((model) => model.bytes).map(part));
  const rest = `Host memory: ${size(host.used_bytes)} of ${size(host.limit_bytes)}. ${resting.join(", ")}`;
  return element("div", "device", element("header", "", title, used), bar, element("p", "faint", rest));
}

function model({ name, base, tier, replicas, requests, memory, predicted, ...rest }) {
  const faults = [rest.error, rest.update_error, rest.warning].filter(Boolean).map((text) => element("p", "fault", text));
  return row(
    element("td", "", name, element("span", "faint", base ? ` on ${base}` : ""), ...faults),
    element("td", "", element("span", `tier ${tier}`, tier), element("span", "faint", rest.waits_for_room ? " waits for room" : "")),
    ...[replicas, requests.running, requests.waiting].map(number),
    number(memory.predicted_bytes ? size(memory.predicted_bytes) : ""),
    number(predicted.wake_seconds ? time(predicted.wake_seconds) : ""),
  );
}

function wakes(all) {
  const total = (wake) => sum(PHASES, (phase) => wake.seconds[phase]);
  const longest = Math.max(...all.map(total), 0.001);
  const part = (wake, phase) => segment(phase, wake.seconds[phase] / longest, `${phase.replace("_", " ")}: ${time(wake.seconds[phase])}`);
  return all.map((wake) =>
    row(
      element("td", "faint", new Date(wake.at).toLocaleTimeString()),
      element("td", "", wake.model),
      element("td", "faint", `from ${wake.from}`),
      element("td", "wide", element("div", "bar phases", ...PHASES.map((phase) => part(wake, phase)))),
      number(time(total(wake))),
    ),
  );
}

function show(status, savings) {
  const stays = status.workers.flatMap((worker) => worker.models);
  const waking = new Set(stays.filter((stay) => ["waiting", "loading"].includes(stay.state)).map((stay) => stay.name));
  const models = status.models.map((it) => (it.tier !== "serving" && waking.has(it.name) ? { ...it, tier: "waking" } : it));
  models.sort((a, b) => TIERS.indexOf(a.tier) - TIERS.indexOf(b.tier));
  const [running, waiting] = ["running", "waiting"].map((kind) => sum(models, (it) => it.requests[kind]));
  const more = row(element("td", "faint", `and ${models.length - MAX_MODELS} more, which \`rouse ps\` lists`));
  fill("figures", [
    figure(`${models.filter((it) => it.tier === "serving").length} of ${models.length}`, "models serving"),
    figure(`${running} + ${waiting}`, "requests running and waiting at this gateway"),
    ...(savings ? saved(savings) : []),
  ]);
  fill("devices", status.workers.map(device), "No worker is running, so no device is held.");
  fill("models", [...models.slice(0, MAX_MODELS).map(model), ...(models.length > MAX_MODELS ? [more] : [])], "None is defined.");
  fill("wakes", wakes(status.wakes), "None yet.");
}

async function get(path) {
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(root + path, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error.message), { status: response.status });
  return body;
}

async function refresh() {
  try {
    show(await get("/status"), await get("/savings").catch(() => null));
    find("notice").textContent = "";
    [document.querySelector("main").hidden, find("unlock").hidden] = [false, true];
  } catch (error) {
    const isLocked = [401, 403].includes(error.status);
    find("notice").textContent = isLocked ? key && error.message : `This is out of date: ${error.message}`;
    document.querySelector("main").hidden ||= isLocked;
    find("unlock").hidden &&= !isLocked;
  }
}

find("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = find("key").value.trim();
});

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
}
