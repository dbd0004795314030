// Runs a program that was linked with wasm.c, on the standard input and output.
import { readFileSync } from "node:fs";
import { buffer } from "node:stream/consumers";

let given = await buffer(process.stdin);
const view = (address, size) => new Uint8Array(instance.exports.memory.buffer, address, size);
const env = {
  read(address, size) {
    view(address, size).set(given.subarray(0, size));
    given = given.subarray(size);
  },
  write: (address, size) => process.stdout.write(view(address, size).slice()),
};
const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]), { env });
process.exitCode = instance.exports._start();
