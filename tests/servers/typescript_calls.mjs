// The TypeScript SDK's 1.x client: node typescript_calls.mjs SDK_FOLDER SERVERS_AS_JSON
// Lists each server's tools and calls one, all at once. Prints each result's text, or why there was none.
import { pathToFileURL } from "node:url";

const [sdk, servers] = process.argv.slice(2);
const load = (path) => import(pathToFileURL(`${sdk}/dist/esm/client/${path}.js`));
const { Client } = await load("index");

async function transport({ url, sse, headers, command, args }) {
  if (command) return new (await load("stdio")).StdioClientTransport({ command, args });
  const Transport = sse ? (await load("sse")).SSEClientTransport : (await load("streamableHttp")).StreamableHTTPClientTransport;
  return new Transport(new URL(url), { requestInit: { headers } });
}

async function attempt(server) {
  const client = new Client({ name: "typescript", version: "1" });
  const patience = { timeout: 30_000 };
  try {
    await client.connect(await transport(server), patience);
    const { tools } = await client.listTools({}, patience);
    if (!tools.some(({ name }) => name === server.tool)) return "not listed";
    return (await client.callTool({ name: server.tool, arguments: {} }, undefined, patience)).content[0].text;
  } catch (error) {
    return String(error);
  } finally {
    await client.close();
  }
}

console.log(JSON.stringify(await Promise.all(JSON.parse(servers).map(attempt))));
process.exit(0);
