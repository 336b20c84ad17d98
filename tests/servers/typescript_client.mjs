// The TypeScript SDK's 1.x client: node typescript_client.mjs SDK_FOLDER URL TOKEN {http,sse} TOOL
// Calls the tool, answers its elicitation with a name, and prints the result.
import { pathToFileURL } from "node:url";

const [sdk, url, token, kind, tool] = process.argv.slice(2);
const load = (path) => import(pathToFileURL(`${sdk}/dist/esm/${path}.js`));
const { Client } = await load("client/index");
const { ElicitRequestSchema } = await load("types");
const Transport =
  kind === "sse"
    ? (await load("client/sse")).SSEClientTransport
    : (await load("client/streamableHttp")).StreamableHTTPClientTransport;

const client = new Client({ name: "typescript", version: "1" }, { capabilities: { elicitation: {} } });
client.setRequestHandler(ElicitRequestSchema, () => ({ action: "accept", content: { name: "Ada" } }));
await client.connect(new Transport(new URL(url), { requestInit: { headers: { Authorization: `Bearer ${token}` } } }));
await client.listTools();
console.log(JSON.stringify(await client.callTool({ name: tool, arguments: {} })));
await client.close();
