// onnxruntime-node on one sequence of 128 tokens. Arguments: the model's folder, and how many runs.
const ort = require("onnxruntime-node");

async function main(folder, runs) {
  let start = performance.now();
  const session = await ort.InferenceSession.create(`${folder}/onnx/model.onnx`, {
    intraOpNumThreads: 2,
  });
  const opening = (performance.now() - start) / 1e3;
  const row = (value) =>
    new ort.Tensor("int64", BigInt64Array.from({ length: 128 }, value), [1, 128]);
  const feed = {
    input_ids: row((_, n) => BigInt(1000 + 7 * n)),
    attention_mask: row(() => 1n),
    token_type_ids: row(() => 0n),
  };
  const times = [];
  let answer;
  while (runs--) {
    start = performance.now();
    answer = await session.run(feed);
    times.push((performance.now() - start) / 1e3);
  }
  const values = [...answer.last_hidden_state.data];
  const facts = [session.inputMetadata, session.outputMetadata];
  console.log(JSON.stringify({ opening, times, values, facts }));
}

main(process.argv[2], Number(process.argv[3]));
