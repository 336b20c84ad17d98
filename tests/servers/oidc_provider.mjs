// oidc-provider with registration off and one client: node oidc_provider.mjs PACKAGE_FOLDER PORT REDIRECT_URI
// With RESOURCE and TOKEN_SECONDS after those, it registers clients too, and gives tokens for that MCP server.
// Any password signs a known account in. PUT /accounts/NAME sets its claims, and DELETE removes it.
import { createServer } from "node:http";
import { json, text } from "node:stream/consumers";
import { pathToFileURL } from "node:url";

const [folder, port, redirect, resource, life] = process.argv.slice(2);
const { default: Provider, errors } = await import(pathToFileURL(`${folder}/lib/index.js`));
const accounts = new Map();
const forResource = {
  registration: { enabled: true },
  revocation: { enabled: true },
  introspection: { enabled: true, allowedPolicy: () => true },
  resourceIndicators: {
    enabled: true,
    getResourceServerInfo: (_, named) => {
      if (named !== resource) throw new errors.InvalidTarget();
      return { scope: "notes", audience: resource, accessTokenTTL: Number(life) };
    },
  },
};
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [
    {
      client_id: "gateway",
      client_secret: "the-gateways-secret",
      redirect_uris: [redirect],
      grant_types: ["authorization_code", "refresh_token"],
    },
  ],
  claims: { openid: ["sub"], profile: ["name", "groups"], email: ["email"] },
  features: { registration: { enabled: false }, devInteractions: { enabled: false }, ...(resource && forResource) },
  rotateRefreshToken: true,
  findAccount: (_, sub) => accounts.get(sub) && { accountId: sub, claims: () => ({ sub, ...accounts.get(sub) }) },
});

// Its own pages would load a font from the internet.
async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  if (request.method === "GET") {
    response.setHeader("Content-Type", "text/html");
    return response.end('<form method="post"><label>Account<input name="account"></label><button>Log in</button></form>');
  }
  const accountId = new URLSearchParams(await text(request)).get("account");
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  if (resource) grant.addResourceScope(resource, "notes");
  await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

const serve = provider.callback();
createServer(async (request, response) => {
  const [, place, name] = request.url.split("/");
  if (place === "interaction") return interact(request, response);
  if (place !== "accounts") return serve(request, response);
  if (request.method === "PUT") accounts.set(name, await json(request));
  else accounts.delete(name);
  response.end();
}).listen(port, "127.0.0.1");
