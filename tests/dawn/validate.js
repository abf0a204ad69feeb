// Reads one shader a line, as JSON, and answers each with Dawn's complaints on a default device.
import { createInterface } from "node:readline";
import { create } from "webgpu";

const gpu = create(["backend=null"]);
const device = await (await gpu.requestAdapter()).requestDevice();

for await (const line of createInterface({ input: process.stdin })) {
  const { code, compute, render } = JSON.parse(line);
  device.pushErrorScope("validation");
  const module = device.createShaderModule({ code });
  for (const stage of compute) {
    device.createComputePipeline({ layout: "auto", compute: { module, ...stage } });
  }
  for (const stage of render) {
    device.createRenderPipeline({ layout: "auto", vertex: { module }, fragment: { module, ...stage } });
  }
  const error = await device.popErrorScope();
  console.log(JSON.stringify(error?.message ?? null));
}
// Dawn's objects are only valid while `gpu` is referenced, and it keeps Node from ending.
process.exit(gpu ? 0 : 1);
