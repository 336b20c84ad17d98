// An official TypeScript client that knows only a URL: node typescript_oauth.mjs PACKAGE_FOLDER URL
// Prints {open} when it wants a browser. Each line of input is a tool to call, and gets {text} or {error}.
import { once } from "node:events";
import { createServer } from "node:http";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const [folder, url] = process.argv.slice(2);
const load = (path) => import(pathToFileURL(`${folder}/dist/${path}`));
const isFirstMajor = folder.endsWith("sdk");
const parts = isFirstMajor ? ["index", "streamableHttp", "auth"].map((name) => `esm/client/${name}.js`) : ["index.mjs"];
const { Client, StreamableHTTPClientTransport, UnauthorizedError } = Object.assign({}, ...(await Promise.all(parts.map(load))));
const say = (value) => console.log(JSON.stringify(value));

const callback = createServer((_, response) => response.end("Signed in")).listen(0, "127.0.0.1");
await once(callback, "listening");
const redirectUrl = `http://127.0.0.1:${callback.address().port}/callback`;
const kept = {};
const authProvider = {
  redirectUrl,
  clientMetadata: { client_name: "TypeScript", redirect_uris: [redirectUrl], grant_types: ["authorization_code", "refresh_token"] },
  redirectToAuthorization: (place) => say({ open: place }),
  invalidateCredentials: () => delete kept.tokens,
};
for (const name of ["clientInformation", "tokens", "codeVerifier", "discoveryState"]) {
  authProvider[name] = () => kept[name];
  authProvider[`save${name[0].toUpperCase()}${name.slice(1)}`] = (value) => (kept[name] = value);
}

const client = new Client({ name: "typescript", version: "1" }, { versionNegotiation: { mode: "auto" } });
const transport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
const [first, answered] = [transport(), once(callback, "request")];
await client.connect(first).catch((error) => {
  if (!(error instanceof UnauthorizedError)) throw error;
});
const answer = new URL((await answered)[0].url, redirectUrl).searchParams;
await first.finishAuth(isFirstMajor ? answer.get("code") : answer);
await client.connect(transport());

for await (const name of createInterface({ input: process.stdin })) {
  await client.callTool({ name, arguments: {} }).then(
    (result) => say({ text: result.content[0].text }),
    (error) => say({ error: String(error) }),
  );
}
process.exit();
