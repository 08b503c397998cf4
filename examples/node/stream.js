// Streams an answer from a running orchestrator: npm install && node stream.js
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const includeDirs = [fileURLToPath(new URL("../../protos", import.meta.url))];
const protos = loader.loadSync("specserve/v1/orchestrator.proto", { includeDirs, defaults: true });
const { Orchestrator } = grpc.loadPackageDefinition(protos).specserve.v1;
const address = process.env.SPECSERVE_ADDRESS ?? "localhost:50050";
const client = new Orchestrator(address, grpc.credentials.createInsecure());

const request = {
  messages: [{ role: "user", content: "Name three rivers." }],
  maxTokens: 40,
  sampling: { temperature: 0 },
};
for await (const part of client.generateStream(request, { deadline: Date.now() + 300_000 })) {
  process.stdout.write(part.text);
  if (part.finishReason) console.log(`\n[${part.finishReason}]`);
}
client.close();
