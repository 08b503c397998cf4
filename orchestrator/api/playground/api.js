// The calls to the orchestrator. Paths are relative, so that a proxy may add a prefix.

const BY_STATUS = {
  413: "The conversation is too large for the proxy in front of the server.",
  502: "The proxy cannot reach the server.",
  503: "The server is not available.",
  504: "The proxy gave up waiting for the server.",
};

export class KeyNeeded extends Error {}

async function call(path, key, options) {
  if (!/^[ -~]*$/.test(key)) throw new KeyNeeded("That API key is not right.");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyNeeded(key ? "That API key is not right." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null); // a proxy answers with a page
  const reason = body?.error?.message ?? BY_STATUS[response.status];
  throw new Error(reason ?? `The server answered with status ${response.status}.`);
}

export async function models(key, signal) {
  return (await (await call("v1/models", key, { signal })).json()).data;
}

export const isHealthy = () => fetch("health").then(({ ok }) => ok, () => false);

export async function* generate(request, key, signal) {
  const options = { method: "POST", body: JSON.stringify(request), signal };
  const { body } = await call("generate", key, options);
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let unfinished = "";
  for (let chunk; !(chunk = await read()).done; ) {
    const blocks = (unfinished + chunk.value).split("\n\n");
    unfinished = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the answer ended.");
}
