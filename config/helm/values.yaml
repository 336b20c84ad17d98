# docs/kubernetes.md explains these.

image:
  repository: ""  # required: build the Dockerfile, and push it to your registry
  tag: ""  # required
  pullSecrets: []  # such as [{name: regcred}]

publicUrl: ""  # required: where clients reach the gateway, such as https://mcp.example.com

# A Secret of yours. Each of its keys becomes the file /etc/gateway-secrets/<key>.
# It must have `store`, the store's URL, and `secret`, from `openssl rand -hex 32`.
secretName: mcp-gateway

# Your gateway.yaml, as text: --set-file config=gateway.yaml. The chart adds `server`, `store` and `secret`.
config: |
  auth:
    tokens:
      - {name: ops, token: "${file:/etc/gateway-secrets/admin-token}", principal: ops, roles: [admin]}
  approvals: {hold: 3s, wait: 20s, notify: approvers}
  upstreams:
    shop: {command: mcp-gateway, args: [demo, shop], isolation: shared, pin: enforce}

# More files beside it, by name: --set-file 'files.policy\.yaml=policy.yaml'
files: {}

# More of the `server` section, such as `cors`. Prefer `replicas` to `workers`, each of which needs its own 1Gi.
server: {}

replicas: 2
maxUnavailable: 1  # while nodes are drained

shutdown:
  delaySeconds: 5  # a pod goes on serving for this long, until the ingress has stopped sending to it
  drainSeconds: 25  # and then running calls get this long

resources:
  requests: {cpu: 250m, memory: 512Mi}
  limits: {memory: 1Gi}  # which suits the default limits.bytes_in_flight; stdio servers come on top

scratchSize: 2Gi  # of /tmp, and of the home folder, where npx and uvx keep what they download

ingress:
  enabled: false
  className: ""
  tlsSecretName: ""
  annotations: {}  # these override the chart's own

serviceMonitor:
  enabled: false
  tokenKey: metrics-token  # in the Secret. Give that token the auditor role in `config`
  interval: 30s
  labels: {}

serviceAccountName: ""
env: []
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
