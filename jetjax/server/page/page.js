
"use strict";
// Whatever the model or the user writes reaches the page through textContent alone.

const $ = (id) => document.getElementById(id);
const NUMBERS = ["block_length", "denoising_steps", "temperature", "max_tokens"];
const LEGENDS = { step: ["early in its block", "late"], confidence: ["sure", "unsure"] };

let turns = [];
let answers = [];
let running = null; // An AbortController, while a reply is under way.
let remembers = true;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

async function call(path, options = {}) {
  const headers = { "content-type": "application/json" };
  if ($("key").value) headers.authorization = `Bearer ${$("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("unlock").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event.choices[0];
    }
  }
  throw new Error("The connection was lost.");
}

// One reply. A frame is what a step left: a count of final tokens, and the open block after them.
class Answer {
  constructor(parent, sampler) {
    this.node = $("answer").content.firstElementChild.cloneNode(true);
    this.node.querySelector("h2").textContent = sampler || "the model's sampler";
    this.slider = this.node.querySelector("input");
    this.slider.oninput = () => this.show(Number(this.slider.value), { byHand: true });
    Object.assign(this, { sampler, tokens: [], frames: [], shown: -1, content: "", follows: true, ended: false });
    parent.append(this.node);
  }

  async fetch(request, signal) {
    const figures = this.node.querySelector(".figures");
    const body = JSON.stringify({ ...request, sampler: this.sampler || null });
    const started = performance.now();
    const playing = this.play();
    try {
      for await (const choice of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
        if (choice.delta.role) continue; // The opening chunk.
        this.add(choice);
        if (!choice.finish_reason) continue;
        const speed = Math.round((1000 * this.tokens.length) / (performance.now() - started));
        const cut = choice.finish_reason === "length" ? ", cut at the limit" : "";
        figures.textContent = `${this.tokens.length} tokens, ${choice.forward_passes} passes, ${speed} tokens/s${cut}`;
      }
    } catch (error) {
      figures.classList.add("error");
      figures.textContent = signal.aborted ? "Stopped." : error.message;
    }
    this.ended = true;
    await playing;
  }

  add(choice) {
    this.content += choice.delta.content ?? "";
    const before = this.frames.at(-1)?.block ?? [];
    const step = (this.frames.at(-1)?.step ?? 0) + 1; // Within the block.
    // A token keeps the step that wrote it. A position is edited once a token has left it.
    const place = (old, id, figures) => {
      const edited = Boolean(old?.edited || (old?.id != null && old.id !== id));
      return { ...figures, id, edited, step: old?.id === id ? old.step : step };
    };
    if (choice.block) {
      const block = choice.block.map((token, at) => place(before[at], token?.id ?? null, { text: token?.token }));
      this.frames.push({ final: this.tokens.length, block, step });
    } else {
      const decoder = (this.decoder ??= new TextDecoder()); // A character can span tokens.
      const fresh = choice.logprobs.content.map(({ bytes, logprob }, at) => {
        const text = decoder.decode(new Uint8Array(bytes), { stream: true });
        return place(before[at], choice.token_ids[at], { text, probability: Math.exp(logprob), of: step });
      });
      this.completeEarlierFrames(fresh, step);
      this.tokens.push(...fresh);
      this.frames.push({ final: this.tokens.length, block: [], step: 0 });
    }
    this.slider.max = this.frames.length - 1;
  }

  // A token's probability, and its block's number of steps, come only with the block's end.
  completeEarlierFrames(fresh, steps) {
    for (const frame of this.frames.filter((each) => each.final === this.tokens.length)) {
      frame.block.forEach((token, at) => {
        token.of = steps;
        if (token.id === fresh[at]?.id) token.probability = fresh[at].probability;
      });
    }
  }

  async play() {
    while (!this.ended || (this.follows && this.shown < this.frames.length - 1)) {
      const pace = running?.signal.aborted ? 0 : Number($("pace").value);
      const last = this.frames.length - 1;
      if (this.follows && this.shown < last) this.show(pace ? this.shown + 1 : last);
      await new Promise((resolve) => setTimeout(resolve, pace || 16));
    }
  }

  show(index, { byHand = false } = {}) {
    const frame = this.frames[index];
    if (!frame) return;
    this.shown = this.slider.value = index;
    if (byHand) this.follows = index === this.frames.length - 1;
    this.node.querySelector(".step").textContent = `step ${index + 1} of ${this.frames.length}`;
    this.node.querySelector(".text").replaceChildren(...[...this.tokens.slice(0, frame.final), ...frame.block].map(span));
  }
}

function span(token) {
  const masked = token.id === null;
  const node = element("span", "token", masked ? "\u00a0\u00a0" : token.text);
  node.classList.toggle("mask", masked);
  node.classList.toggle("edited", token.edited);
  if (masked) return node;
  const known = token.probability !== undefined;
  node.title = `token ${token.id}, step ${token.step} of its block`;
  if (known) node.title += `, probability ${token.probability.toFixed(3)}`;
  const byStep = $("colour").value === "step";
  if (byStep || known) {
    node.classList.add("shaded");
    const share = byStep ? (token.step - 1) / Math.max((token.of ?? 8) - 1, 1) : 1 - token.probability;
    node.style.setProperty("--share", Math.min(share, 1));
  }
  return node;
}

async function ask(text) {
  if (running || !text.trim() || !$("settings").reportValidity()) return;
  running = new AbortController();
  $("send").textContent = "Stop";
  $("prompt").value = "";
  const messages = [...turns, { role: "user", content: text }];
  const request = {
    messages,
    seed: Math.floor(Math.random() * 2 ** 31), // One for both samplers.
    stream: true,
    stream_options: { every_step: true },
    logprobs: true,
    return_token_ids: true,
  };
  for (const name of NUMBERS) if ($(name).value) request[name] = Number($(name).value);

  const row = element("div", "answers");
  $("chat").append(element("p", "question", text), row);
  const samplers = [$("sampler-a").value, ...($("sampler-b").value ? [$("sampler-b").value] : [])];
  const own = samplers.map((sampler) => new Answer(row, sampler));
  answers.push(...own);
  window.scrollTo(0, document.body.scrollHeight);
  await Promise.all(own.map((answer) => answer.fetch(request, running.signal)));
  if (remembers && own[0].content && row.isConnected) {
    turns = [...messages, { role: "assistant", content: own[0].content }];
  }
  running = null;
  $("send").textContent = "Send";
}

async function connect() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    $("model").textContent = model.id;
    $("block_length").placeholder = model.block_length ?? "all";
    for (const select of [$("sampler-a"), $("sampler-b")]) {
      select.replaceChildren(select.firstElementChild, ...model.samplers.map((name) => new Option(name)));
    }
    const chips = model.examples.map((text) => Object.assign(element("button", "", text), { onclick: () => ask(text) }));
    $("examples").replaceChildren(...chips);
    remembers = !chips.length; // The demo model knows only single questions.
    $("unlock").hidden = true;
    $("notice").textContent = "";
  } catch (error) {
    $("notice").textContent = error.message;
  }
}

function recolour() {
  [$("low").textContent, $("high").textContent] = LEGENDS[$("colour").value];
  for (const answer of answers) answer.show(answer.shown);
}

function onSubmit(id, action) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}

onSubmit("ask", () => (running ? running.abort() : ask($("prompt").value)));
onSubmit("unlock", connect);
onSubmit("settings", () => {});
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask($("prompt").value);
};
$("colour").onchange = recolour;
$("reset").onclick = () => {
  running?.abort();
  [turns, answers] = [[], []];
  $("chat").replaceChildren();
};
recolour();
connect();
