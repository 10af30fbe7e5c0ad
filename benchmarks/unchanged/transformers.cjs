// transformers.js embeds eight sentences. Arguments: the model's folder, and how many runs.
const { env, pipeline } = require("@huggingface/transformers");

async function main(folder, runs) {
  env.allowRemoteModels = false;
  let start = performance.now();
  const embed = await pipeline("feature-extraction", folder, {
    dtype: "fp32",
    session_options: { intraOpNumThreads: 2 },
  });
  const opening = (performance.now() - start) / 1e3;
  const texts = Array.from({ length: 8 }, (_, n) => `It burned ${"on and ".repeat(n)}on.`);
  const times = [];
  let answer;
  while (runs--) {
    start = performance.now();
    answer = await embed(texts, { pooling: "mean", normalize: true });
    times.push((performance.now() - start) / 1e3);
  }
  console.log(JSON.stringify({ opening, times, values: [...answer.data], facts: answer.dims }));
}

main(process.argv[2], Number(process.argv[3]));
