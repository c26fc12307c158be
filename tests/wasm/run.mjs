// Runs the module that is built from train.rs. Printing is all that it is given.
import { readFile } from "node:fs/promises";

const print = (start, length) => {
  console.log(new TextDecoder().decode(new Uint8Array(instance.exports.memory.buffer, start, length)));
};
const { instance } = await WebAssembly.instantiate(await readFile(process.argv[2]), { host: { print } });
instance.exports.run();
