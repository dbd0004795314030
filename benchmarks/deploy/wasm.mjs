// The timing of wasm.py: node wasm.mjs JOB. It prints each model's least time and its output.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { load } from "../../examples/web/popcnn.mjs";

const TURN_MS = 100;
const WARM_CALLS = 5; // V8 optimises a function only after it has run for a while
const { packages, models, seconds } = JSON.parse(process.argv[2]);

async function ourCall({ path, input }) {
  const model = await load(readFileSync(path));
  const x = new model.inputs[0].constructor(new Uint8Array(readFileSync(input)).buffer);
  return () => model.run(x)[0];
}

async function peerCall({ path, input, shape }) {
  const ort = createRequire(`${packages}/`)("onnxruntime-web");
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(readFileSync(path));
  const x = new Float32Array(new Uint8Array(readFileSync(input)).buffer);
  const feeds = { [session.inputNames[0]]: new ort.Tensor(x, shape) };
  return async () => (await session.run(feeds))[session.outputNames[0]].data;
}

const calls = {};
const results = {};
for (const [name, model] of Object.entries(models)) {
  calls[name] = await (model.path.endsWith(".onnx") ? peerCall : ourCall)(model);
  for (let call = 0; call < WARM_CALLS; call++) await calls[name]();
  results[name] = { ms: Infinity, output: Array.from(await calls[name]()) };
}
const deadline = performance.now() + 1000 * seconds;
do {
  for (const [name, call] of Object.entries(calls)) {
    const end = performance.now() + TURN_MS;
    for (let start; (start = performance.now()) < end; ) {
      await call();
      results[name].ms = Math.min(results[name].ms, performance.now() - start);
    }
  }
} while (performance.now() < deadline);
console.log(JSON.stringify(results));
