// Text reaches the page as text nodes only, so nothing that a model says can be markup.

const POLL_MS = 1000;
const HEAT_KEPT = 0.7; // of an expert's heat, at each poll in which its layer ran
const MAP_HEIGHT = 264;

const $ = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "");
const headers = () => ({ "content-type": "application/json", "x-api-key": $("key").value });

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  const amount = bytes / 1024 ** power;
  return `${amount.toFixed(power && amount < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function showMemory({ plan, memory }) {
  // The engine measures the runtime, and gives experts what it doesn't use of its allowance.
  const rest = plan.budget - plan.dense_bytes - memory.experts - memory.kv;
  const runtime = Math.min(plan.runtime_bytes, rest);
  const uses = [
    ["runtime", "Runtime and scratch", runtime],
    ["dense", "Dense weights", plan.dense_bytes],
    ["experts", "Experts", memory.experts],
    ["kv", "KV", memory.kv],
    ["disk", "Free", rest - runtime],
  ];
  $("bar").replaceChildren();
  $("uses").replaceChildren();
  for (const [kind, label, bytes] of uses) {
    $("bar").appendChild(element("div", kind)).style.flexGrow = bytes;
    $("uses").appendChild(element("li")).append(element("i", kind), `${label} ${size(bytes)}`);
  }
  $("resident").textContent =
    `${size(memory.resident)} resident, peak ${size(memory.peak)}, budget ${size(plan.budget)}`;
}

let experts = { layers: [], cached: [], routed: [] };
let heat = [];

function showExperts({ plan, experts: now }) {
  heat = now.routed.map((row, layer) => {
    const uses = row.map((count, i) => Math.max(count - (experts.routed[layer]?.[i] ?? 0), 0));
    const kept = uses.some(Boolean) ? HEAT_KEPT : 1;
    return uses.map((count, i) => count + kept * (heat[layer]?.[i] ?? 0));
  });
  experts = now;
  const cells = now.cached.flat();
  const held = number(cells.filter(Boolean).length);
  $("cached").textContent =
    `${held} of ${number(cells.length)} cached, ${size(plan.expert_bytes)} in all`;
  drawMap();
}

function drawMap() {
  const canvas = $("map");
  const rows = heat.length;
  const height = Math.min(MAP_HEIGHT, 22 * rows);
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  const [disk, cached, hot] = ["disk", "experts", "hot"].map(
    (kind) => getComputedStyle(document.querySelector(`i.${kind}`)).backgroundColor,
  );
  heat.forEach((row, layer) => {
    const [wide, high] = [canvas.width / row.length, canvas.height / rows];
    const gap = Math.min(wide, high) > 5 ? 1 : 0;
    const most = Math.max(...row, 1);
    row.forEach((value, i) => {
      const [x, y] = [Math.round(i * wide), Math.round(layer * high)];
      const [w, h] = [Math.round((i + 1) * wide) - x - gap, Math.round((layer + 1) * high) - y - gap];
      pen.fillStyle = experts.cached[layer][i] ? cached : disk;
      pen.fillRect(x, y, w, h);
      // Heat is a bar, which leaves the cell's own colour in sight; in a small cell, a tint.
      pen.fillStyle = hot;
      if (gap) {
        const length = Math.round(((w - 2) * value) / most);
        pen.fillRect(x + 1, y + Math.round(h * 0.3), length, Math.round(h * 0.4));
      } else {
        pen.globalAlpha = value / most;
        pen.fillRect(x, y, w, h);
        pen.globalAlpha = 1;
      }
    });
  });
}

function showRequests({ requests }) {
  const rows = requests.map((request) => {
    const { state, prompt_tokens: prompt, cached_tokens: cached, expert_hits: hits } = request;
    const progress = state === "prefill" ? ` ${percent(request.prefilled_tokens, prompt)}` : "";
    const row = element("tr");
    row.append(
      element("td", "", request.id),
      element("td", state, state + progress),
      ...[
        number(prompt),
        `${number(cached)} (${percent(cached, prompt)})`,
        number(request.completion_tokens),
        request.first_token_s === null ? "" : `${request.first_token_s.toFixed(2)} s`,
        request.tokens_per_second ? request.tokens_per_second.toFixed(1) : "",
        size(request.expert_bytes_read),
        percent(hits, hits + request.expert_misses),
        size(request.kv_bytes_read),
      ].map((text) => element("td", "", text)),
    );
    const diverged = request.diverged_at === null ? "" : `, diverged at ${request.diverged_at}`;
    row.title = `${request.path}: ${request.loaded_tokens} tokens from disk${diverged}`;
    return row;
  });
  $("requests").replaceChildren(...rows);
}

async function poll() {
  let state = "offline";
  try {
    const response = document.hidden ? null : await fetch("status", { headers: headers() });
    if (response?.status === 401) {
      $("key").hidden = false;
      state = "needs the API key";
    } else if (response?.ok) {
      const status = await response.json();
      const { model, family, context, threads } = status.plan;
      $("model").textContent = `${model} · ${family} · context ${number(context)} · threads ${threads}`;
      for (const show of [showMemory, showExperts, showRequests]) show(status);
      state = "live";
    }
  } catch (error) {
    if (!(error instanceof TypeError)) throw error; // which is how fetch says "unreachable"
  } finally {
    $("link").textContent = state;
    $("link").classList.toggle("live", state === "live");
    setTimeout(poll, POLL_MS);
  }
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const whole = (rest + read.value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}

let transcript = [];
let answering = null; // the AbortController of the answer in progress

async function ask(content) {
  const [thought, answer, note] = ["thought", "answer", "note"].map((kind) => element("p", kind));
  const [log, turn, messages] = [$("log"), element("div"), transcript];
  turn.append(thought, answer, note);
  log.append(element("p", "user", content), turn);
  log.scrollTop = log.scrollHeight;
  messages.push({ role: "user", content });
  try {
    const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } });
    const request = { method: "POST", headers: headers(), body, signal: answering.signal };
    const response = await fetch("v1/chat/completions", request);
    if (!response.ok) throw new Error((await response.json()).error.message);
    for await (const line of lines(response)) {
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      if (line.startsWith(": ")) note.textContent = line.slice(2);
      if (!line.startsWith("data: {")) continue;
      const { error, choices, usage } = JSON.parse(line.slice(6));
      if (error) throw new Error(error.message);
      const delta = choices[0]?.delta ?? {};
      if (delta.reasoning_content) thought.append(delta.reasoning_content);
      if (delta.content) answer.append(delta.content);
      note.textContent = usage ? describe(usage) : "";
      if (following) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    note.textContent = error.name === "AbortError" ? "Stopped" : error.message;
    note.classList.toggle("error", error.name !== "AbortError");
  }
  const said = { content: answer.textContent, reasoning_content: thought.textContent };
  if (said.content || said.reasoning_content) messages.push({ role: "assistant", ...said });
  else messages.pop();
}

function describe({ prompt_tokens, prompt_tokens_details, completion_tokens, io }) {
  return [
    `${number(prompt_tokens_details.cached_tokens)} of ${number(prompt_tokens)} prompt tokens reused`,
    `${number(completion_tokens)} generated`,
    `${size(io.expert_bytes_read + io.dense_bytes_read + io.kv_bytes_read)} read from disk`,
  ].join(" · ");
}

$("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (answering) return answering.abort();
  const content = $("prompt").value.trim();
  if (!content) return;
  $("prompt").value = "";
  $("send").textContent = "Stop";
  answering = new AbortController();
  await ask(content);
  answering = null;
  $("send").textContent = "Send";
});

$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) $("form").requestSubmit();
});

$("clear").addEventListener("click", () => {
  answering?.abort();
  transcript = [];
  $("log").replaceChildren();
});

$("map").addEventListener("pointermove", ({ offsetX, offsetY, target }) => {
  const layer = Math.floor((offsetY / target.clientHeight) * heat.length);
  const i = Math.floor((offsetX / target.clientWidth) * heat[layer]?.length);
  if (experts.routed[layer]?.[i] === undefined) return;
  const place = experts.cached[layer][i] ? "cached" : "on disk";
  $("pointed").textContent =
    `Layer ${experts.layers[layer]}, expert ${i}: ${place}, used ${number(experts.routed[layer][i])} times`;
});

addEventListener("resize", drawMap);
poll();
