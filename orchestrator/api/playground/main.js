// Model output only ever goes into text nodes, so it cannot become markup.

const $ = (id) => document.getElementById(id);
let running = null;

async function call(path, options = {}) {
  const headers = $("key").value ? { authorization: `Bearer ${$("key").value}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("key-field").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function servedModel() {
  const [model] = (await (await call("v1/models")).json()).data;
  $("model").textContent = model.id;
  return model;
}

async function* events(request) {
  const options = { method: "POST", body: JSON.stringify(request), signal: running.signal };
  const reader = (await call("generate", options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const blocks = (unfinished + chunk.value).split("\n\n");
    unfinished = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the output ended.");
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Streams one output into a panel. Times start at the first token: the second run finds the
// prompt already cached, so counting it would be unfair.
async function show(panel, request) {
  const counts = { draft: 0, correction: 0, bonus: 0 };
  const result = { text: "", seconds: 0 };
  let started, tokens = 0;
  for await (const event of events(request)) {
    event.pieces.forEach((piece, index) => {
      const origin = event.origins[index].replace("ORIGIN_", "").toLowerCase();
      counts[origin] += 1;
      if (piece.rejected) panel.querySelector("pre").append(element("del", piece.rejected.join("|")));
      if (piece.reasoningContent) panel.querySelector("pre").append(element("i", piece.reasoningContent, origin));
      panel.querySelector("pre").append(element("span", piece.text ?? "", origin));
    });
    if (started) tokens += event.tokenIds.length;
    started ??= performance.now();
    result.text += (event.reasoningContent ?? "") + (event.text ?? "");
    result.seconds = (performance.now() - started) / 1000;
    result.seed = event.seed ?? "0";

    const judged = counts.draft + counts.correction;
    panel.querySelector(".figures").textContent = [
      `${result.seconds.toFixed(1)} s`,
      tokens && `${(tokens / result.seconds).toFixed(1)} tokens/s`,
      judged && `${Math.round((100 * counts.draft) / judged)}% accepted`,
    ].filter(Boolean).join(" · ");
  }
  return result;
}

async function run(compare) {
  const content = $("prompt").value;
  const { id, has_chat_template: hasTemplate } = await servedModel();
  const request = {
    model: id,
    ...(hasTemplate ? { messages: [{ role: "user", content }] } : { prompt: content }),
    maxTokens: $("max-tokens").valueAsNumber,
    sampling: { temperature: $("temperature").valueAsNumber, seed: $("seed").value || undefined },
    trace: true,
  };
  const fast = await show($("speculative"), request);
  if (!compare) return `Seed ${fast.seed}.`;

  const sampling = { ...request.sampling, seed: fast.seed };
  const plain = await show($("plain"), { ...request, sampling, gamma: 0 });
  if (plain.text !== fast.text) throw new Error(`The texts differ, with seed ${fast.seed}.`);
  const times = `${fast.seconds.toFixed(1)} s against ${plain.seconds.toFixed(1)} s`;
  const ratio = (plain.seconds / fast.seconds).toFixed(2);
  return `The texts match. ${times}: ${ratio}× the speed of plain decoding. Seed ${fast.seed}.`;
}

function setRunning(controller) {
  running = controller;
  $("generate").disabled = $("compare").disabled = Boolean(controller);
  $("stop").disabled = !controller;
}

$("settings").addEventListener("submit", async (event) => {
  event.preventDefault();
  const compare = event.submitter === $("compare");
  document.querySelectorAll("pre, .figures, #verdict").forEach((node) => node.replaceChildren());
  $("plain").hidden = !compare;
  $("verdict").className = "";
  setRunning(new AbortController());
  try {
    $("verdict").textContent = await run(compare);
  } catch (error) {
    const wasStopped = running.signal.aborted;
    $("verdict").className = wasStopped ? "" : "failed";
    $("verdict").textContent = wasStopped ? "Stopped." : error.message;
  }
  setRunning(null);
});
$("stop").addEventListener("click", () => running.abort());
servedModel().catch((error) => ($("verdict").textContent = error.message));
