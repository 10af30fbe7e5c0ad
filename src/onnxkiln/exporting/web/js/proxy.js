// An engine in a worker, for `env.wasm.proxy`. Each call is a message, and so is its answer.
import { Engine } from "./engine.js";
import { startWorker } from "./workers.js";

const POLL_MILLISECONDS = 10;

/** Gives a function that calls a method of the worker's engine. */
export async function proxiedEngine() {
  const calls = new Map();
  let count = 0;
  let failure;
  const worker = await startWorker((cause) => {
    failure = new Error(`the worker for env.wasm.proxy failed: ${cause.message}`, { cause });
    for (const call of calls.values()) call.reject(failure);
  });
  worker.listen(({ id, progress, error, value }) => {
    const call = calls.get(id);
    if (progress) call?.onProgress?.(progress);
    else if (error) call?.reject(error);
    else call?.resolve(value);
  });
  worker.hold(false);

  return async (method, { signal, onProgress, ...argument } = {}) => {
    const id = count++;
    // The `terminate` option has no event, so this asks.
    const poll =
      signal && setInterval(() => signal.aborted && worker.post({ id }), POLL_MILLISECONDS);
    try {
      if (failure) throw failure;
      signal?.throwIfAborted();
      worker.hold(true);
      worker.post({ id, method, argument });
      return await new Promise((resolve, reject) => calls.set(id, { resolve, reject, onProgress }));
    } catch (error) {
      signal?.throwIfAborted();
      throw error;
    } finally {
      clearInterval(poll);
      calls.delete(id);
      worker.hold(calls.size > 0);
      if (method === "close") worker.stop();
    }
  };
}

let served;
const controllers = new Map();

/** The worker's side. A message with no method cancels the call with its id. */
export async function serveCall({ id, method, argument }, parent) {
  if (!method) return controllers.get(id)?.abort(new Error("cancelled"));
  controllers.set(id, new AbortController());
  try {
    served ??= new Engine();
    const onProgress = (progress) => parent.post({ id, progress });
    const value = await served[method]({
      ...argument,
      signal: controllers.get(id).signal,
      onProgress,
    });
    parent.post(
      { id, value },
      value?.outputs?.flatMap(({ data }) => data.buffer ?? []),
    );
  } catch (error) {
    parent.post({ id, error });
  } finally {
    controllers.delete(id);
  }
}
