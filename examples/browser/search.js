// One piece of code drives every engine, since an export has the interface of onnxruntime-web.
import { Tokenizer } from "./node_modules/@huggingface/tokenizers/dist/tokenizers.min.mjs";
import { PASSAGES } from "./passages.js";

const ORT = "./node_modules/onnxruntime-web/dist/";
const MOST_TOKENS = 256;
const RESULTS = 4;

const settings = new URLSearchParams(location.search);
const passages = PASSAGES.slice(0, Number(settings.get("passages")) || undefined);
const threads = crossOriginIsolated
  ? Number(settings.get("threads")) || Math.min(navigator.hardwareConcurrency, 4)
  : 1;
const input = document.querySelector("input");
const status = document.querySelector("#status");

const json = async (path) => (await fetch(path)).json();
const tokenizer = new Tokenizer(
  ...(await Promise.all(
    ["tokenizer", "tokenizer_config"].map((name) => json(`model/${name}.json`)),
  )),
);

function tokensOf(text) {
  const { ids } = tokenizer.encode(text);
  return ids.length > MOST_TOKENS ? [...ids.slice(0, MOST_TOKENS - 1), ids.at(-1)] : ids;
}

const shown = (ms) =>
  ms < 1000 ? `${ms.toFixed(ms < 100 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(2)} s`;
const nextFrame = () => new Promise((resume) => setTimeout(resume));

/** One engine, and its column of the page. */
class Engine {
  vectors = [];
  indexing = 0;

  constructor(title, script, model, provider) {
    Object.assign(this, { title, script, model, provider });
    this.column = document.querySelector("template").content.firstElementChild.cloneNode(true);
    this.show("h2", title);
    document.querySelector("main").append(this.column);
  }

  show(selector, text) {
    this.column.querySelector(selector).textContent = text;
  }

  async open() {
    this.show(".state", "Opening the model…");
    const start = performance.now();
    this.ort = await import(this.script);
    this.ort.env.wasm.numThreads = threads;
    this.session = await this.ort.InferenceSession.create(this.model, {
      executionProviders: [this.provider],
      cache: false, // Storing the weights would go on in the background of the race.
      onProgress: ({ loaded, total }) =>
        this.show(".state", `Reading the weights: ${Math.floor((100 * loaded) / total)}%`),
    });
    await this.embed(tokensOf("A first run compiles the code."));
    this.show(".opening", shown(performance.now() - start));
  }

  /** The mean over the tokens, scaled to length 1, and how long the model took. */
  async embed(ids) {
    const row = (values) =>
      new this.ort.Tensor("int64", BigInt64Array.from(values, BigInt), [1, ids.length]);
    const feeds = {
      input_ids: row(ids),
      attention_mask: row(ids.map(() => 1)),
      token_type_ids: row(ids.map(() => 0)),
    };
    const start = performance.now();
    const { data, dims } = (await this.session.run(feeds)).last_hidden_state;
    const time = performance.now() - start;
    const sums = new Float32Array(dims[2]);
    data.forEach((value, index) => (sums[index % sums.length] += value));
    const length = Math.hypot(...sums);
    return { vector: sums.map((sum) => sum / length), time };
  }

  async index() {
    for (const passage of passages) {
      const { vector, time } = await this.embed(tokensOf(passage));
      this.vectors.push(vector);
      this.indexing += time;
      this.show(".state", `Passage ${this.vectors.length} of ${passages.length}`);
      this.show(".indexing", shown(this.indexing));
      drawBars();
      await nextFrame();
    }
    const cores = `${threads} thread${threads > 1 ? "s" : ""}`;
    this.show(".state", this.provider === "webgpu" ? "On the GPU" : `WebAssembly, ${cores}`);
  }

  async search(text) {
    const list = this.column.querySelector("ol");
    if (!text.trim()) return list.replaceChildren();
    const { vector, time } = await this.embed(tokensOf(text));
    const best = this.vectors
      .map((other, index) => ({
        index,
        score: other.reduce((sum, x, n) => sum + x * vector[n], 0),
      }))
      .sort((a, b) => b.score - a.score);
    this.show(".query", shown(time));
    list.replaceChildren(
      ...best.slice(0, RESULTS).map(({ index, score }) => {
        const [item, number] = ["li", "span"].map((tag) => document.createElement(tag));
        Object.assign(number, { className: "score", textContent: score.toFixed(3) });
        item.append(number, passages[index]);
        return item;
      }),
    );
  }
}

const engines = [
  new Engine("onnxkiln", "./model/minilm.mjs", "model/minilm.onnx", "wasm"),
  new Engine("onnxruntime-web", `${ORT}ort.wasm.min.mjs`, "model/model.onnx", "wasm"),
];
const adapter = await navigator.gpu?.requestAdapter().catch(() => null);
if (adapter && (!adapter.info?.isFallbackAdapter || settings.get("webgpu") === "always")) {
  engines.push(
    new Engine("onnxruntime-web, WebGPU", `${ORT}ort.webgpu.min.mjs`, "model/model.onnx", "webgpu"),
  );
}
const ready = [];

/** Each bar is as long as its engine has taken. */
function drawBars() {
  const longest = Math.max(...engines.map(({ indexing }) => indexing));
  for (const { column, indexing } of engines) {
    column.querySelector(".bar").style.width = `${(100 * indexing) / longest}%`;
  }
}

function verdict() {
  const [ours, theirs] = engines;
  if (!ready.includes(ours) || !ready.includes(theirs)) return "";
  const ratio = (theirs.indexing / ours.indexing).toFixed(1);
  return `On the CPU, onnxkiln ran at ${ratio} times the speed of onnxruntime-web.`;
}

// Searches take turns, and one that a later keystroke has overtaken is dropped.
let turn = Promise.resolve();
function search() {
  const text = input.value;
  turn = turn.then(async () => {
    if (text !== input.value) return;
    for (const engine of ready) {
      await engine.search(text).catch((error) => engine.show(".state", error.message));
    }
    status.textContent = `${text.trim() ? `Results for “${text}”.` : "Type a question."} ${verdict()}`;
  });
  return turn;
}
input.addEventListener("input", search);

for (const engine of engines) {
  try {
    await engine.open();
    await engine.index();
    ready.push(engine);
    await search();
  } catch (error) {
    engine.show(".state", `It stopped: ${error.message}`);
  }
}
if (!ready.length) status.textContent = "No engine could open the model.";
document.body.className = "finished";
