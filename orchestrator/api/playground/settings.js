// The settings form. What is left empty takes the model's default. The key is never stored.

const form = document.getElementById("settings");
const SAMPLING = {
  temperature: ["temperature", 1],
  topK: ["top_k", "off"],
  topP: ["top_p", "off"],
  minP: ["min_p", "off"],
  repetitionPenalty: ["repetition_penalty", 1],
  presencePenalty: ["presence_penalty", 0],
  frequencyPenalty: ["frequency_penalty", 0],
};
const STORED = `specserve settings ${location.pathname}`;
const values = () => Object.fromEntries(new FormData(form));
const saved = new URLSearchParams(localStorage.getItem(STORED) ?? "");
let served = [];

for (const [name, value] of saved) {
  if (form.elements[name]) form.elements[name].value = value;
}
form.addEventListener("input", () => {
  localStorage.setItem(STORED, new URLSearchParams(values()));
  showDefaults();
});

export function offerModels(models) {
  const chosen = form.elements.model.value || saved.get("model");
  served = models;
  form.elements.model.replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
  showDefaults();
}

export const chosenModel = () => served.find(({ id }) => id === form.elements.model.value);

function showDefaults() {
  for (const [name, [field, otherwise]] of Object.entries(SAMPLING)) {
    form.elements[name].placeholder = chosenModel()?.default_sampling[field] ?? otherwise;
  }
}

export function checkSettings() {
  const seed = form.elements.seed.value.trim();
  if (!/^\d*$/.test(seed) || BigInt(seed) >= 2n ** 64n) {
    throw new Error("The seed must be a whole number from 0 up, of at most 19 digits, or empty.");
  }
  const invalid = form.querySelector(":invalid");
  if (invalid) throw new Error(`${invalid.labels[0].innerText.trim()}: ${invalid.validationMessage}`);
}

// A GenerateRequest in protobuf's JSON. A model with no chat template continues the last message.
export function buildRequest(messages) {
  const { model, system, maxTokens, seed, stop, gamma, rule, reasoningEffort, ...sampling } = values();
  const number = (text) => (text === "" ? undefined : Number(text));
  const opening = system ? [{ role: "system", content: system }] : [];
  const input = chosenModel().has_chat_template
    ? { messages: [...opening, ...messages], reasoningEffort }
    : { prompt: messages.at(-1).content };
  for (const name in sampling) sampling[name] = number(sampling[name]);
  sampling.seed = seed.trim() || undefined;
  const limits = { maxTokens: number(maxTokens), stop: stop ? [stop] : [] };
  return { model, ...input, ...limits, sampling, gamma: number(gamma), rule, trace: true };
}
