// The part of onnxruntime-web's interface that an export has, and what it adds.

export declare namespace Tensor {
  interface DataTypeMap {
    float32: Float32Array;
    float64: Float64Array;
    /** A Float16Array where the engine has one. */
    float16: Uint16Array;
    bfloat16: Uint16Array;
    int8: Int8Array;
    int16: Int16Array;
    int32: Int32Array;
    int64: BigInt64Array;
    uint8: Uint8Array;
    uint16: Uint16Array;
    uint32: Uint32Array;
    uint64: BigUint64Array;
    bool: Uint8Array;
    string: string[];
  }
  type Type = keyof DataTypeMap;
  type DataType = DataTypeMap[Type];
}

export declare class Tensor<T extends Tensor.Type = Tensor.Type> {
  constructor(
    type: T,
    data: Tensor.DataTypeMap[T] | readonly (number | bigint | boolean)[],
    dims?: readonly number[],
  );
  constructor(data: Tensor.DataTypeMap[T] | readonly boolean[], dims?: readonly number[]);
  readonly type: T;
  readonly dims: readonly number[];
  readonly data: Tensor.DataTypeMap[T];
  readonly size: number;
  readonly location: "cpu" | "none";
  getData(): Promise<Tensor.DataTypeMap[T]>;
  reshape(dims: readonly number[]): Tensor<T>;
  dispose(): void;
}

export type TypedTensor<T extends Tensor.Type> = Tensor<T>;

export declare namespace InferenceSession {
  /** Options of onnxruntime-web that are not listed here have no effect on the exported model. */
  interface SessionOptions {
    /** The folder of the .wasm and .weights files. By default, that of the module. */
    folder?: string | URL;
    /** Whether the weights are kept in the browser's cache. By default they are. */
    cache?: boolean;
    onProgress?: (progress: { loaded: number; total: number; fromCache: boolean }) => void;
    signal?: AbortSignal;
    intraOpNumThreads?: number;
    [option: string]: unknown;
  }
  interface RunOptions {
    signal?: AbortSignal;
    /** Set it to true, also during the run, to cancel the run. */
    terminate?: boolean;
    tag?: string;
    logSeverityLevel?: 0 | 1 | 2 | 3 | 4;
    logVerbosityLevel?: number;
  }
  interface StepOptions extends RunOptions {
    /** Outputs with a row for each new position may then have only their last rows. */
    lastRows?: number;
  }
  interface ValueMetadata {
    readonly name: string;
    readonly isTensor: true;
    readonly type: Tensor.Type;
    readonly shape: readonly (number | string)[];
    /** For a classifier's list of maps, which is a matrix here: the key of each column. */
    readonly keys?: readonly (number | string)[];
  }
  type FeedsType = { readonly [name: string]: Tensor };
  type FetchesType = readonly string[] | { readonly [name: string]: Tensor | null };
  type ReturnType = Outputs & { readonly [name: string]: Tensor };
}

export declare class InferenceSession {
  private constructor();
  /** Opens the exported model. */
  static create(options?: InferenceSession.SessionOptions): Promise<InferenceSession>;
  /** The export's own .onnx file opens the exported model. Any other goes to `env.fallback`. */
  static create(
    model: string | URL | Uint8Array | ArrayBufferLike | undefined,
    options?: InferenceSession.SessionOptions,
  ): Promise<InferenceSession>;
  static create(
    model: ArrayBufferLike,
    byteOffset: number,
    byteLength?: number,
    options?: InferenceSession.SessionOptions,
  ): Promise<InferenceSession>;
  readonly inputNames: readonly string[];
  readonly outputNames: readonly string[];
  readonly inputMetadata: readonly InferenceSession.ValueMetadata[];
  readonly outputMetadata: readonly InferenceSession.ValueMetadata[];
  /** The .wasm file in use. */
  readonly build: string;
  readonly threads: number;
  run(
    feeds: InferenceSession.FeedsType,
    options?: InferenceSession.RunOptions,
  ): Promise<InferenceSession.ReturnType>;
  run(
    feeds: InferenceSession.FeedsType,
    fetches: InferenceSession.FetchesType,
    options?: InferenceSession.RunOptions,
  ): Promise<InferenceSession.ReturnType>;
  stream(): Stream;
  release(): Promise<void>;
  startProfiling(): void;
  endProfiling(): void;
}

/** Runs that keep the model's state between them. A step that fails leaves it as it was. */
export interface Stream {
  /** How many positions the KV cache holds. */
  readonly length: number;
  run(
    feeds: InferenceSession.FeedsType,
    options?: InferenceSession.StepOptions,
  ): Promise<InferenceSession.ReturnType>;
  run(
    feeds: InferenceSession.FeedsType,
    fetches: readonly string[],
    options?: InferenceSession.StepOptions,
  ): Promise<InferenceSession.ReturnType>;
  rewind(positions: number): Promise<void>;
  reset(): Promise<void>;
  fork(): Promise<Stream>;
  release(): Promise<void>;
}

export declare const env: {
  wasm: {
    numThreads?: number;
    /** Run in a worker. */
    proxy?: boolean;
    /** "fixed" rules out relaxed SIMD. */
    simd?: boolean | "fixed" | "relaxed";
    [option: string]: unknown;
  };
  webgl: Record<string, unknown>;
  webgpu: Record<string, unknown>;
  readonly versions: { readonly onnxkiln: string };
  logLevel?: "verbose" | "info" | "warning" | "error" | "fatal";
  debug?: boolean;
  /** Loads the module that opens all other models: onnxruntime-web, or another export. */
  fallback: () => Promise<unknown>;
};

declare const all: {
  InferenceSession: typeof InferenceSession;
  Tensor: typeof Tensor;
  env: typeof env;
};
export default all;
