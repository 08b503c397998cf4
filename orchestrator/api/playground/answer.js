// One answer on the page. Model output only ever goes into text nodes, so it cannot become markup.

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

export class Answer {
  text = "";
  thinking = "";
  // Times start at the first token: a second run finds the prompt cached, which would be unfair.
  seconds = 0;
  tokens = 0;
  counts = { draft: 0, correction: 0, bonus: 0 };
  last = {};
  #started;

  constructor(title) {
    this.panel = document.getElementById("answer").content.firstElementChild.cloneNode(true);
    this.panel.className = title.toLowerCase();
    this.panel.querySelector(".title").textContent = title;
  }

  add(event) {
    event.pieces.forEach((piece, index) => this.#addPiece(piece, event.origins[index]));
    if (this.#started) this.tokens += event.tokenIds.length;
    this.#started ??= performance.now();
    this.seconds = (performance.now() - this.#started) / 1000;
    this.text += event.text ?? "";
    this.thinking += event.reasoningContent ?? "";
    this.last = event;

    const { draft, correction } = this.counts;
    this.panel.querySelector(".figures").textContent = [
      `${this.seconds.toFixed(1)} s`,
      this.tokens && this.seconds && `${(this.tokens / this.seconds).toFixed(1)} tokens/s`,
      draft + correction && `${Math.round((100 * draft) / (draft + correction))}% accepted`,
      event.finishReason === "length" && "cut off at the token limit",
    ].filter(Boolean).join(" · ");
  }

  #addPiece({ text, reasoningContent, rejected }, source) {
    const origin = source.replace("ORIGIN_", "").toLowerCase();
    const [thinking, said] = this.panel.querySelectorAll("pre");
    this.counts[origin] += 1;
    if (rejected) (reasoningContent ? thinking : said).append(element("del", rejected.join("|")));
    if (text) said.append(element("span", text, origin));
    if (reasoningContent) {
      thinking.parentElement.hidden = false;
      thinking.append(element("span", reasoningContent, origin));
    }
  }
}
