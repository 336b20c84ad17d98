// Asks for a refund with the official TypeScript client, and waits for it as a model would.
const [sdk, url, token, refund] = process.argv.slice(2);
const { Client } = await import(`${sdk}/dist/esm/client/index.js`);
const { StreamableHTTPClientTransport } = await import(`${sdk}/dist/esm/client/streamableHttp.js`);

const client = new Client({ name: "typescript", version: "1" });
const requestInit = { headers: { Authorization: `Bearer ${token}` } };
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));
await client.listTools();
let result = await client.callTool({ name: "shop__refund", arguments: JSON.parse(refund) });
const { code, decision_id } = result._meta["mcp-gateway/outcome"];
console.log(code);
while (result._meta["mcp-gateway/outcome"]?.code === "pending_approval") {
  result = await client.callTool({ name: "action__wait", arguments: { decision_id } });
}
console.log(JSON.stringify(result.structuredContent));
await client.close();
