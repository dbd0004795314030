// Runs a module that `popcnn export MODEL net.wasm` wrote, in a browser or in Node.

const ARRAYS = { int8: Int8Array, uint8: Uint8Array, int32: Int32Array, float32: Float32Array };
const BOX_BYTES = 24;

/** `bytes` are the file's content. `inputs` and `outputs` are views of the module's memory. */
export async function load(bytes) {
  const { module, instance } = await WebAssembly.instantiate(bytes);
  const [section] = WebAssembly.Module.customSections(module, "popcnn");
  if (!section) throw new Error("popcnn export did not write this module");
  const description = JSON.parse(new TextDecoder().decode(section));
  const { memory, net_run, net_detect } = instance.exports;
  const view = ({ type, address, size }) => new ARRAYS[type](memory.buffer, address, size);
  const [inputs, outputs] = [description.inputs.map(view), description.outputs.map(view)];
  const addresses = (arrays) => arrays.map((array) => array.byteOffset);

  function copyIn(given) {
    const [lengths, wanted] = [given, inputs].map((arrays) => arrays.map((x) => x.length).join());
    if (lengths !== wanted) throw new Error(`the model takes ${wanted} values, not ${lengths}`);
    inputs.forEach((input, number) => input.set(given[number]));
  }

  /** Takes an array for each input, and gives a list of the outputs. */
  function run(...given) {
    copyIn(given);
    net_run(...addresses(inputs), ...addresses(outputs), description.workspace);
    return outputs.map((output) => output.slice());
  }

  /** A detector's boxes, best first, in pixels of the input. */
  function detect(pixels, { threshold = 0.25, iou = description.boxes?.iou } = {}) {
    if (!description.boxes) throw new Error("the model is not a detector");
    const { address, capacity } = description.boxes;
    copyIn([pixels]);
    const rest = [threshold, iou, address, capacity, description.workspace];
    return Array.from({ length: net_detect(...addresses(inputs), ...rest) }, (_, number) => {
      const box = address + number * BOX_BYTES;
      const [x0, y0, x1, y1, score] = new Float32Array(memory.buffer, box, 5);
      return { x0, y0, x1, y1, score, classId: new Int32Array(memory.buffer, box, 6)[5] };
    });
  }

  return { description, inputs, outputs, run, detect };
}
