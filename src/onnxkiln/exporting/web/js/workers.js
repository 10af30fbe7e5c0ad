// Workers that run this very script: the threads of the runtime's pool, and a proxied engine.
import { IS_NODE, importAtRunTime } from "./files.js";

const NODE_MARK = "?onnxkiln-worker";

/** A worker or a parent, in a browser or in Node, as {post, listen}. */
function portOf(end) {
  return {
    post: (message, transfer) => end.postMessage(message, transfer),
    listen: (handle) =>
      IS_NODE ? end.on("message", handle) : end.addEventListener("message", (e) => handle(e.data)),
  };
}

function browserWorker() {
  try {
    // Bundlers recognize exactly this form.
    return new Worker(new URL("./NAME.mjs", import.meta.url), {
      type: "module",
      name: "onnxkiln NAME",
    });
  } catch {
    // A script on another origin cannot be a worker, but a worker can import it.
    const source = new Blob([`import ${JSON.stringify(import.meta.url)}`], {
      type: "text/javascript",
    });
    return new Worker(URL.createObjectURL(source), { type: "module", name: "onnxkiln NAME" });
  }
}

/** A port with `stop`, and `hold`, which says whether the worker keeps Node running. */
export async function startWorker(onError) {
  let worker;
  let isStopped = false;
  if (IS_NODE) {
    const threads = await importAtRunTime("node:worker_threads");
    const script = JSON.stringify(import.meta.url.split("?")[0] + NODE_MARK);
    worker = new threads.Worker(`import(${script})`, { eval: true, execArgv: [] });
    worker.on("error", onError).on("exit", () => isStopped || onError(new Error("it ended")));
    worker.unref();
  } else {
    worker = browserWorker();
    worker.onerror = (event) => onError(new Error(event.message ?? "its script did not load"));
  }
  const hold = (isHeld) => (isHeld ? worker.ref?.() : worker.unref?.());
  const stop = () => {
    isStopped = true;
    hold(true);
    return worker.terminate();
  };
  return { ...portOf(worker), hold, stop };
}

/** If this script runs as one of its own workers, pass each message and the parent's port on. */
export function serveIfWorker(handle) {
  const serve = (port) => port.listen((message) => handle(message, port));
  if (IS_NODE && import.meta.url.endsWith(NODE_MARK)) {
    importAtRunTime("node:worker_threads").then(({ parentPort }) => serve(portOf(parentPort)));
  } else if (globalThis.WorkerGlobalScope && globalThis.name === "onnxkiln NAME") {
    serve(portOf(globalThis));
  }
}

/** The imports that take and free a lock, which is one int32. */
export function lockImports(memory) {
  const word = (lock) => new Int32Array(memory.buffer, Number(lock), 1);
  return {
    sleep(lock) {
      while (Atomics.compareExchange(word(lock), 0, 0, 1)) Atomics.wait(word(lock), 0, 1);
    },
    wake(lock) {
      Atomics.store(word(lock), 0, 0);
      Atomics.notify(word(lock), 0);
    },
  };
}

/** Be a thread of the pool, until the worker is stopped. */
export function work({ module, memory, stackTop, argument }) {
  const unused = WebAssembly.Module.imports(module).map(({ name }) => [name, () => 0n]);
  const env = { ...Object.fromEntries(unused), ...lockImports(memory), memory };
  const { exports } = new WebAssembly.Instance(module, { env, Math });
  exports.__stack_pointer.value = stackTop;
  exports.work(argument);
}

let channel;
const waiting = [];

/** Let the event loop run. Unlike a timer, a message is not delayed in a hidden tab. */
export function nextTask() {
  if (IS_NODE) return new Promise((resume) => setImmediate(resume));
  if (!channel) {
    channel = new MessageChannel();
    channel.port1.onmessage = () => waiting.shift()();
  }
  channel.port2.postMessage(0);
  return new Promise((resume) => waiting.push(resume));
}
