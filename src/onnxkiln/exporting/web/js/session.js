// The interface of onnxruntime-web, for this one model. Any other goes to onnxruntime-web itself.
import { answerOf, checkedCount, checkedFetches, checkedInputs, signalOf } from "./arguments.js";
import { Engine } from "./engine.js";
import { IS_NODE, importAtRunTime, readWhole, resolved } from "./files.js";
import { ABI, MODEL } from "./model.js";
import { proxiedEngine, serveCall } from "./proxy.js";
import { serveIfWorker, work } from "./workers.js";

const MOST_DEFAULT_THREADS = 8;
const EXPORT_MARK = "onnxkiln-export:";

export const env = {
  wasm: {},
  webgl: {},
  webgpu: {},
  // With a version for "web", transformers.js would download the code of onnxruntime-web at once.
  versions: { onnxkiln: MODEL.version },
  logLevel: "warning",
  fallback: () => importAtRunTime("onnxruntime-web"),
};

async function threadCount(options) {
  const asked = checkedCount(
    "the number of threads",
    options.intraOpNumThreads || env.wasm.numThreads || 0,
    0,
  );
  if (!IS_NODE && !globalThis.crossOriginIsolated) return 1;
  if (asked) return Math.min(asked, ABI.MOST_THREADS);
  const os = IS_NODE && (await importAtRunTime("node:os"));
  const logical = (os ? os.availableParallelism?.() : navigator.hardwareConcurrency) ?? 1;
  // Beyond a few, half of the logical cores are usually hyperthreads or slow cores.
  return Math.min(Math.max(Math.min(logical, 4), Math.ceil(logical / 2)), MOST_DEFAULT_THREADS);
}

/** The bytes and the options, from each form that onnxruntime-web's `create` takes. */
async function modelAndOptions(model, rest) {
  if (typeof model === "string" || model instanceof URL) {
    return [await readWhole(await resolved(String(model)), rest[0]?.signal), rest[0]];
  }
  if (ArrayBuffer.isView(model)) {
    return [new Uint8Array(model.buffer, model.byteOffset, model.byteLength), rest[0]];
  }
  if (typeof model?.byteLength === "number") {
    const range = rest.filter((each) => typeof each === "number");
    return [new Uint8Array(model, ...range), rest[range.length]];
  }
  if (model == null || Object.getPrototypeOf(model) === Object.prototype)
    return [null, model ?? rest[0]];
  throw new TypeError("the model must be a URL or bytes. Leave it out to open the exported one");
}

/** The part of a model, as text, in which an export's NAME.onnx says what it stands for. */
const stubText = (bytes) => new TextDecoder().decode(bytes.slice(0, MODEL.identifierEnd));

async function openElsewhere(bytes, options) {
  const isStub = stubText(bytes).includes(EXPORT_MARK);
  const problem = isStub
    ? `this .onnx file stands for the export of another model than ${MODEL.name}`
    : `this is not the model of ${MODEL.name}.mjs, so it needs onnxruntime-web`;
  let other;
  try {
    other = await env.fallback();
  } catch (cause) {
    throw new Error(`${problem}. env.fallback did not load: ${cause.message}`, { cause });
  }
  if (other.InferenceSession === InferenceSession || (isStub && !other.env.versions.onnxkiln)) {
    throw new Error(problem);
  }
  for (const part of ["wasm", "webgl", "webgpu"]) Object.assign(other.env[part], env[part]);
  other.env.logLevel = env.logLevel;
  return other.InferenceSession.create(bytes, options);
}

function metadataOf({ name, type, shape, keys }) {
  return { name, isTensor: true, type, shape: [...shape], ...(keys && { keys }) };
}

async function runOn(call, stream, feeds, second, third) {
  const isStream = stream !== undefined;
  const inputs = checkedInputs(feeds, isStream);
  const { wanted, buffers, options } = checkedFetches(second, third, isStream);
  if (isStream && Object.values(buffers).some(Boolean)) {
    throw new TypeError("a stream makes its own output tensors, so its fetches are only names");
  }
  const lastRows =
    options.lastRows === undefined ? undefined : checkedCount("lastRows", options.lastRows, 1);
  const { outputs, length } = await call("run", {
    inputs,
    wanted,
    stream,
    lastRows,
    signal: signalOf(options),
  });
  return { answer: answerOf(wanted, outputs, buffers), length };
}

export class InferenceSession {
  #engine;
  #call = async (method, argument) => {
    if (!this.#engine) throw new Error("the session is released");
    return this.#engine(method, argument);
  };

  /** Use `create`. */
  constructor(engine, { build, threads }) {
    const required = MODEL.inputs.filter((spec) => !spec.optional);
    this.#engine = engine;
    this.inputNames = required.map(({ name }) => name);
    this.outputNames = MODEL.outputs.map(({ name }) => name);
    this.inputMetadata = required.map(metadataOf);
    this.outputMetadata = MODEL.outputs.map(metadataOf);
    this.build = build;
    this.threads = threads;
  }

  static async create(model, ...rest) {
    const [bytes, given] = await modelAndOptions(model, rest);
    if (bytes && !stubText(bytes).includes(MODEL.identifier)) return openElsewhere(bytes, given);
    const options = given ?? {};
    const { signal, onProgress, cache } = options;
    const folder =
      options.folder && (await resolved(String(options.folder).replace(/\/?$/, "/"))).href;
    const threads = await threadCount(options);
    const onlyPlainSimd = env.wasm.simd === "fixed";
    const local = env.wasm.proxy ? undefined : new Engine();
    const engine = local ? (method, argument) => local[method](argument) : await proxiedEngine();
    try {
      const settings = { threads, onlyPlainSimd, folder, signal, onProgress, cache };
      return new InferenceSession(engine, await engine("open", settings));
    } catch (error) {
      await engine("close").catch(() => {});
      throw error;
    }
  }

  async run(feeds, fetches, options) {
    return (await runOn(this.#call, undefined, feeds, fetches, options)).answer;
  }

  /** Runs that keep the model's state between them, such as a decoder's KV cache. */
  stream() {
    if (!MODEL.inputs.some((spec) => spec.isState)) {
      throw new Error(
        `${MODEL.name} has no state: no output looks like the next value of an input`,
      );
    }
    return new Stream(this.#call);
  }

  /** Runs that were started before it finish first. */
  async release() {
    const engine = this.#engine;
    this.#engine = undefined;
    await engine?.("close");
  }

  startProfiling() {}

  endProfiling() {}
}

let streamCount = 0;

class Stream {
  #session;
  #id = streamCount++;
  #length = 0;
  #isReleased = false;
  #call = async (method, argument) => {
    if (this.#isReleased) throw new Error("the stream is released");
    return this.#session(method, { stream: this.#id, ...argument });
  };

  constructor(session) {
    this.#session = session;
  }

  get length() {
    return this.#length;
  }

  async run(feeds, fetches, options) {
    const { answer, length } = await runOn(this.#call, this.#id, feeds, fetches, options);
    this.#length = length;
    return answer;
  }

  async rewind(positions) {
    this.#length = await this.#call("rewind", {
      positions: checkedCount("positions", positions, 0),
    });
  }

  async reset() {
    this.#length = await this.#call("reset");
  }

  async fork() {
    const copy = new Stream(this.#session);
    copy.#length = await this.#call("copy", { stream: copy.#id, source: this.#id });
    return copy;
  }

  async release() {
    const closed = this.#call("closeStream");
    this.#isReleased = true;
    await closed.catch(() => {}); // It, or its session, was released already.
  }
}

serveIfWorker((message, parent) =>
  message.thread ? work(message.thread) : serveCall(message, parent),
);
