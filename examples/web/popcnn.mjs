// Runs a module that `popcnn export MODEL net.wasm` wrote, in a browser or in Node.

const ARRAYS = { uint8: Uint8Array, int32: Int32Array, float32: Float32Array };

/** `bytes` are the file's content. `inputs` and `outputs` are views of the module's memory. */
export async function load(bytes) {
  const { module, instance } = await WebAssembly.instantiate(bytes);
  const [section] = WebAssembly.Module.customSections(module, "popcnn");
  const description = JSON.parse(new TextDecoder().decode(section));
  const { memory, net_run } = instance.exports;
  const view = ({ type, address, size }) => new ARRAYS[type](memory.buffer, address, size);
  const [inputs, outputs] = [description.inputs.map(view), description.outputs.map(view)];
  const addresses = [...inputs, ...outputs].map((array) => array.byteOffset);

  /** Takes an array for each input, and gives a list of the outputs. */
  function run(...given) {
    const [lengths, wanted] = [given, inputs].map((arrays) => arrays.map((x) => x.length).join());
    if (lengths !== wanted) throw new Error(`the model takes ${wanted} values, not ${lengths}`);
    inputs.forEach((input, number) => input.set(given[number]));
    net_run(...addresses, description.workspace);
    return outputs.map((output) => output.slice());
  }

  return { description, exports: instance.exports, inputs, outputs, run };
}
