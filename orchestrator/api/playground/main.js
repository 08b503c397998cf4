// The conversation, and the race against plain decoding.

import { Answer, element } from "./answer.js";
import { KeyNeeded, generate, isHealthy, models } from "./api.js";
import { buildRequest, checkSettings, chosenModel, offerModels } from "./settings.js";

const $ = (id) => document.getElementById(id);
const PATIENCE_MS = 1000;
const WAITING = "Waiting for a model to come into service…";
const READING = "Reading the prompt…";
let history = [];
let running = null;

function say(text, isFailure = false) {
  Object.assign($("verdict"), { textContent: text, className: isFailure ? "failed" : "" });
}

function report(error) {
  if (error instanceof KeyNeeded) {
    $("key-field").hidden = false;
    $("key").focus();
  }
  say(error.message, true);
}

// With no target in service, the orchestrator holds this call until there is one.
async function loadModels(signal) {
  const timer = setTimeout(say, PATIENCE_MS, WAITING);
  try {
    offerModels(await models($("key").value, signal));
  } finally {
    clearTimeout(timer);
  }
}

async function stream(answer, request) {
  const log = $("conversation");
  say(READING);
  setTimeout(async () => {
    const isReading = () => $("verdict").textContent === READING;
    if (isReading() && !(await isHealthy()) && isReading()) say(WAITING);
  }, PATIENCE_MS);
  for await (const event of generate(request, $("key").value, running.signal)) {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    say("");
    answer.add(event);
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }
}

function judge(fast, plain, rule) {
  const isSame = fast.text === plain.text && fast.thinking === plain.thinking;
  if (!isSame && rule === "coupled") throw new Error(`The texts differ, with seed ${fast.last.seed}.`);
  const texts = isSame ? "The texts match." : `Under the ${rule} rule, a seed's text depends on the draft.`;
  if (!fast.last.numDraftTokens) return `${texts} No draft tokens were used, so both runs were plain.`;
  if (!fast.tokens || !plain.tokens) return `${texts} The answer is too short to time.`;
  const ratio = fast.tokens / fast.seconds / (plain.tokens / plain.seconds);
  return `${texts} ${ratio.toFixed(2)}× the speed of plain decoding.`;
}

async function send(compares) {
  checkSettings();
  await loadModels(running.signal);
  const question = { role: "user", content: $("prompt").value };
  const request = buildRequest([...history, question]);
  const [asked, answered] = ["user", "assistant"].map((role) => element("div", "", `turn ${role}`));
  const fast = new Answer("Speculative");
  asked.append(element("pre", question.content));
  answered.append(fast.panel);
  $("conversation").append(asked, answered);
  answered.scrollIntoView({ block: "end" });
  $("prompt").value = "";
  try {
    await stream(fast, request);
  } finally {
    if (fast.last.tokenIds) {
      history.push(question, { role: "assistant", content: fast.text, reasoningContent: fast.thinking });
    } else {
      // Nothing came, so the message goes back to be sent again.
      [asked, answered].forEach((turn) => turn.remove());
      $("prompt").value ||= question.content;
    }
  }
  const seed = fast.last.seed ?? "0";
  const note = chosenModel().has_chat_template ? "" : " This model only continues a text.";
  if (!compares) return `Seed ${seed}.${note}`;
  const plain = new Answer("Plain");
  answered.append(plain.panel);
  await stream(plain, { ...request, sampling: { ...request.sampling, seed }, gamma: 0 });
  return `${judge(fast, plain, request.rule)} Seed ${seed}.`;
}

function setRunning(controller) {
  running = controller;
  for (const id of ["generate", "compare", "clear"]) $(id).disabled = Boolean(controller);
  $("stop").disabled = !controller;
}

$("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  setRunning(new AbortController());
  say("");
  try {
    say(await send(event.submitter === $("compare")));
  } catch (error) {
    if (running.signal.aborted) say("Stopped.");
    else report(error);
  }
  setRunning(null);
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("composer").requestSubmit();
});
$("stop").addEventListener("click", () => running.abort());
$("clear").addEventListener("click", () => {
  history = [];
  $("conversation").replaceChildren();
  say("");
});
$("settings").addEventListener("submit", (event) => event.preventDefault());

const refresh = () => loadModels().then(() => running || say(""), (error) => running || report(error));
$("key").addEventListener("change", refresh);
refresh();
