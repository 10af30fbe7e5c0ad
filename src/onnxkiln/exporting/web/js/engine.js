// JavaScript as a host of the runtime: see onnxkiln/engine/abi.py and stream_layout.py.
// Tensors here are plain {type, dims, data}, and the caller has checked them.
import { chooseBuild, compileBuild, loadWeights, lookUpWeights } from "./files.js";
import { Record } from "./header.js";
import { Heap, noMemory } from "./heap.js";
import { ABI, MODEL } from "./model.js";
import { ARRAYS, sizeOf } from "./tensor.js";
import { lockImports, nextTask, startWorker } from "./workers.js";

const STACK_BYTES = 256 << 10;
// The walker returns after about this many cycles of work, and the event loop gets a turn after
// this many milliseconds of running.
const BUDGET = 5_000_000;
const SLICE = 12;

let lastTurn = 0;

/** Between two pieces of a run: give the event loop a turn if one is due, and stop if asked to. */
async function pause(signal) {
  if (performance.now() - lastTurn > SLICE) {
    await nextTask();
    lastTurn = performance.now();
  }
  signal?.throwIfAborted();
}

function splitMix(seed) {
  const wrap = (bits) => BigInt.asUintN(64, bits);
  let bits = wrap(seed + 0x9e3779b97f4a7c15n);
  bits = wrap((bits ^ (bits >> 30n)) * 0xbf58476d1ce4e5b9n);
  bits = wrap((bits ^ (bits >> 27n)) * 0x94d049bb133111ebn);
  return bits ^ (bits >> 31n);
}

export class Engine {
  #heap = new Heap();
  #queue = Promise.resolve();
  #workers = [];
  #streams = new Map();
  #draws = [];
  #exports;
  #header;
  #headerAddress;
  #host;
  #model;
  #threads;
  #strings;
  #stored;

  /** Gives the name of the build in use. */
  async open({ threads, onlyPlainSimd, ...options }) {
    const heap = this.#heap;
    const build = chooseBuild(onlyPlainSimd);
    const [module, cached] = await Promise.all([
      compileBuild(build, options),
      lookUpWeights(options),
    ]);
    this.#exports = (
      await WebAssembly.instantiate(module, { env: this.#imports(module), Math })
    ).exports;
    heap.top = this.#exports.__heap_base.value;

    // A run never waits for a thread, so one that starts late, or never, costs only speed.
    const warn = (error) => console.warn(`${MODEL.name} has lost a thread: ${error.message}`);
    try {
      while (this.#workers.length < threads - 1) this.#workers.push(await startWorker(warn));
    } catch (error) {
      warn(error);
    }
    this.#threads = this.#workers.length + 1;

    const weights = await loadWeights(heap, this.#exports.checksum, cached, options);
    this.#stored = weights.stored;

    const [header] = WebAssembly.Module.customSections(module, "header");
    this.#header = new Record(new DataView(header), "Header");
    this.#headerAddress = heap.require(header.byteLength, "a plan");
    heap.bytes(this.#headerAddress, header.byteLength).set(new Uint8Array(header));
    this.#host = this.#newWords(Array(ABI.HOST_WORDS).fill(0));
    this.#call("fill_host", this.#host, this.#headerAddress);
    heap.setWords(this.#host, ABI.HOST_MEMORY, [heap.limit]);
    this.#model = this.#call("open_model", this.#host, this.#headerAddress, weights.address, 0);
    if (!this.#model) throw noMemory(ABI.ALIGNMENT, "a model");

    return { build: build.name, threads: this.#threads };
  }

  /** The outputs whose numbers are `wanted`. An input that is undefined takes its default. */
  async run({ inputs, wanted, stream, lastRows, signal }) {
    const strings = new Map();
    const tensors = [];
    try {
      // They are copied at once, so the caller may change its arrays while the run waits.
      for (const input of inputs) tensors.push(input ? this.#write(input, strings) : 0);
      return await this.#inTurn(async () => {
        signal?.throwIfAborted();
        const read = (take) => wanted.map((number) => this.#read(take(number), number, strings));
        if (stream === undefined)
          return { outputs: await this.#runBatch(tensors, wanted, signal, read) };
        const outputs = await this.#step(this.#stream(stream), tensors, lastRows, signal, read);
        return { outputs, length: this.#call("stream_length", this.#stream(stream)) };
      });
    } finally {
      tensors.forEach((tensor) => this.#heap.free(tensor));
    }
  }

  /** These give the length of the stream that they changed. */
  rewind({ stream, positions }) {
    return this.#change(stream, "rewind_stream", () => [positions]);
  }

  reset({ stream }) {
    return this.#change(stream, "reset_stream", () => []);
  }

  copy({ stream, source }) {
    return this.#change(stream, "copy_stream", () => [this.#stream(source), 0, 0]);
  }

  closeStream({ stream }) {
    return this.#inTurn(() => {
      if (this.#streams.has(stream)) this.#call("close_stream", this.#streams.get(stream));
      this.#streams.delete(stream);
    });
  }

  /** The memory goes with the last reference to this object. */
  close() {
    return this.#inTurn(async () => {
      await Promise.all([this.#stored, ...this.#workers.splice(0).map((worker) => worker.stop())]);
    });
  }

  #imports(module) {
    const heap = this.#heap;
    let started = 0;
    return {
      ...lockImports(heap.memory),
      memory: heap.memory,
      allocate: (length) => BigInt(heap.allocate(Number(length))),
      free: (address) => heap.free(Number(address)),
      new_lock: () => {
        const lock = heap.allocate(8);
        if (lock) heap.setWords(lock, 0, [0]);
        return BigInt(lock);
      },
      start_thread: (_work, argument) => {
        const stack = started < this.#workers.length && heap.allocate(STACK_BYTES);
        if (!stack) return -1n;
        const thread = { module, memory: heap.memory, stackTop: stack + STACK_BYTES, argument };
        this.#workers[started].post({ thread });
        return BigInt(started++);
      },
    };
  }

  #call(name, ...parameters) {
    return Number(this.#exports[name](...parameters.map(BigInt)) ?? 0);
  }

  #inTurn(task) {
    const result = this.#queue.then(task);
    this.#queue = result.then(
      () => {},
      () => {},
    );
    return result;
  }

  #newWords(values) {
    const address = this.#heap.require(8 * values.length, "a request");
    this.#heap.setWords(address, 0, values);
    return address;
  }

  /** Inside a run a string is its number: in the model's table, or else among those `added`. */
  #modelStrings() {
    if (!this.#strings) {
      const texts = this.#header.record("objects", "ObjectTypes")?.texts("strings") ?? [];
      this.#strings = { texts, numbers: new Map(texts.map((text, number) => [text, number])) };
    }
    return this.#strings;
  }

  #write({ type, dims, data }, added) {
    if (type === "string") {
      const { texts, numbers } = this.#modelStrings();
      data = BigInt64Array.from(data, (text) => {
        if (!numbers.has(text) && !added.has(text)) added.set(text, texts.length + added.size);
        return BigInt(numbers.get(text) ?? added.get(text));
      });
    }
    const heap = this.#heap;
    const front = Math.ceil((8 * (ABI.TENSOR_WORDS + dims.length)) / ABI.ALIGNMENT) * ABI.ALIGNMENT;
    const tensor = heap.require(front + data.byteLength, "an input");
    heap.setWords(tensor, ABI.TENSOR_DATA, [tensor + front]);
    heap.setWords(tensor, ABI.TENSOR_SHAPE, [tensor + 8 * ABI.TENSOR_WORDS]);
    heap.setWords(tensor, ABI.TENSOR_WORDS, dims);
    const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
    heap.bytes(tensor + front, bytes.length).set(bytes);
    return tensor;
  }

  /** Copy an output, and free the runtime's tensor. */
  #read(tensor, number, added) {
    const heap = this.#heap;
    const { type, shape } = MODEL.outputs[number];
    try {
      const dims = shape.map((_, axis) => heap.number(heap.number(tensor, ABI.TENSOR_SHAPE), axis));
      const Elements = type === "string" ? BigInt64Array : ARRAYS[type];
      const start = heap.number(tensor, ABI.TENSOR_DATA);
      const data = new Elements(heap.memory.buffer, start, sizeOf(dims)).slice();
      if (type !== "string") return { type, dims, data };
      const { texts } = this.#modelStrings();
      const own = [...added.keys()];
      const text = (word) => texts[Number(word)] ?? own[Number(word) - texts.length] ?? "";
      return { type, dims, data: Array.from(data, text) };
    } finally {
      this.#call("release", this.#host, tensor);
    }
  }

  /** A padded batch runs as its rows if it can: see onnxkiln/engine/row_layout.py. */
  async #runBatch(tensors, wanted, signal, read) {
    const padded = this.#header.record("padding", "RowLayout")?.records("outputs", "PaddedOutput");
    if (!padded) return this.#run(0, tensors, signal, read);
    const inputs = this.#newWords(tensors);
    const finish = (take) =>
      read((number) => {
        const tensor = take(number);
        this.#call("zero_hidden", this.#model, inputs, number, tensor);
        return tensor;
      });
    const showsPadding = wanted.some((number) => padded[number].word("shows_padding"));
    const rows = showsPadding ? 0 : this.#call("start_rows", this.#model, inputs);
    try {
      try {
        let status = rows ? ABI.STATUS_RUNNING : ABI.STATUS_FAILED;
        while (status === ABI.STATUS_RUNNING) {
          status = this.#call("walk_rows", rows, this.#threads, BUDGET);
          await pause(signal);
        }
        if (status === ABI.STATUS_DONE) return finish((n) => this.#call("take_joined", rows, n));
      } finally {
        if (rows) this.#call("finish_rows", rows);
      }
      return await this.#run(0, tensors, signal, finish);
    } finally {
      this.#heap.free(inputs);
    }
  }

  /** Walk the plan to its end. `finish` gets a function that takes an output, and the frame. */
  async #run(entryPoint, inputs, signal, finish) {
    const heap = this.#heap;
    const words = Array(ABI.REQUEST_WORDS).fill(0);
    words[ABI.REQUEST_ENTRY_POINT] = entryPoint;
    words[ABI.REQUEST_MEMORY_LIMIT] = heap.limit;
    const request = this.#newWords([...words, ...inputs, ...MODEL.outputs.map(() => 0)]);
    const frame = this.#call("start", this.#model, request);
    heap.free(request);
    if (!frame) throw noMemory(ABI.SCRATCH_BYTES, "a run");
    try {
      for (;;) {
        await pause(signal);
        if (heap.number(frame, ABI.STATUS) === ABI.STATUS_DONE)
          return finish((number) => this.#call("take_output", frame, number), frame);
        this.#call("walk", frame + 8 * ABI.ALONE, 1, this.#threads, BUDGET);
        this.#serve(frame);
      }
    } finally {
      this.#call("finish", frame);
    }
  }

  #serve(frame) {
    const register = (number) => this.#heap.word(frame, number);
    switch (Number(register(ABI.STATUS))) {
      case ABI.STATUS_HOST_CALL:
        return this.#drawRandomKey(frame, Number(register(ABI.DETAIL)));
      case ABI.STATUS_NO_MEMORY:
      case ABI.STATUS_OVER_LIMIT:
        throw noMemory(register(ABI.DETAIL), "a run");
      case ABI.STATUS_FAILED: {
        const fits = (failure) =>
          [-1n, register(ABI.COUNTER)].includes(failure.word("instruction")) &&
          failure.word("fault") <= register(ABI.FAULT);
        const failure = this.#header.records("failures", "Failure").find(fits);
        const message = failure.record("message", "Message");
        const values = message.numbers("registers").map(register);
        throw new Refusal(
          message
            .texts("pieces")
            .map((piece, n) => piece + (values[n] ?? ""))
            .join(""),
        );
      }
    }
  }

  /** The key of a random operator. With a seed, it is the one that Python and C give. */
  #drawRandomKey(frame, number) {
    const call = this.#header.records("host_calls", "HostCall")[number];
    const key = { type: "uint64", dims: [], data: new BigUint64Array(1) };
    const draws = (this.#draws[number] ??= { count: 0n, tensor: this.#write(key) });
    const chance = () => BigInt(Math.floor(Math.random() * 2 ** 53));
    const bits = splitMix(
      splitMix(call.word("has_seed") ? call.word("seed") : chance()) + draws.count++,
    );
    this.#heap.setWords(this.#heap.number(draws.tensor, ABI.TENSOR_DATA), 0, [bits]);
    const [result] = call.records("results", "Operand");
    this.#heap.setWords(frame, result.number("address"), [draws.tensor]);
  }

  #stream(id) {
    if (!this.#streams.has(id)) {
      const layout = this.#headerAddress + this.#header.record("stream", "StreamLayout").offset;
      const stream = this.#call("open_stream", this.#host, this.#headerAddress, layout);
      if (!stream) throw noMemory(ABI.ALIGNMENT, "a stream");
      this.#streams.set(id, stream);
    }
    return this.#streams.get(id);
  }

  #callOnStream(name, stream, ...parameters) {
    const result = this.#call(name, stream, ...parameters);
    const detail = this.#heap.number(stream, ABI.STREAM_DETAIL);
    switch (result) {
      case ABI.STREAM_NO_MEMORY:
        throw noMemory(detail, "a state");
      case ABI.STREAM_STATE_GIVEN: {
        const input = MODEL.inputs[detail].name;
        throw new Error(
          `input "${input}" is state, which the stream feeds itself after its first step`,
        );
      }
      case ABI.STREAM_IRREVERSIBLE: {
        const state = this.#header.record("stream", "StreamLayout").text("irreversible");
        throw new Error(
          `this stream cannot rewind: a step replaces the state "${state}" instead of appending to it`,
        );
      }
      case ABI.STREAM_TOO_FAR:
        throw new RangeError(
          `cannot rewind ${parameters[0]} positions: the stream holds ${detail}`,
        );
      case ABI.STREAM_EVICTED:
        throw new RangeError(
          `cannot rewind ${parameters[0]} positions: the sliding window has moved on, ` +
            `and the stream can rewind only ${detail}`,
        );
    }
    return result;
  }

  #change(id, name, parameters) {
    return this.#inTurn(() => {
      this.#callOnStream(name, this.#stream(id), ...parameters());
      return this.#call("stream_length", this.#stream(id));
    });
  }

  async #step(stream, tensors, lastRows, signal, read) {
    const finish = (take, frame) => {
      const outputs = read(take);
      this.#call("commit_step", stream, frame);
      return outputs;
    };
    for (let mayAppend = 1; ; mayAppend = 0) {
      const words = this.#newWords([...tensors, 0]);
      let entryPoint;
      try {
        const rows = lastRows ?? ABI.LONGEST_AXIS;
        entryPoint = this.#callOnStream("begin_step", stream, words, mayAppend, rows, 0);
        const length = tensors.length + entryPoint;
        const inputs = Array.from({ length }, (_, number) => this.#heap.word(words, number));
        return await this.#run(entryPoint, inputs, signal, finish);
      } catch (error) {
        if (!entryPoint || !(error instanceof Refusal)) throw error;
      } finally {
        this.#heap.free(words);
      }
    }
  }
}

/** The plan does not accept these inputs. */
class Refusal extends Error {}
