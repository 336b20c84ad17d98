# An answer to prompt injection. Once a caller has read both private data and untrusted content,
# its next call that reaches the outside world waits for a person. See docs/labels.md.
#
# It goes by each tool's `openWorldHint`. A tool that has none counts as reaching the outside world,
# and never as private, so name your own private sources below, or set `open_world: false` for them
# in gateway.yaml. Its rules only tighten your others, so it can go anywhere in policy.files.

labels:
  - {tools: ["*"], when: "!tool.open_world", add: private, for: 1h}
  - {resources: ["*"], add: private, for: 1h}
  # - {tools: ["crm__*", "mail__read*"], add: private, for: 1h}

  - {tools: ["*"], when: tool.open_world, add: untrusted, for: 1h}
  - {resources: ["http://*", "https://*"], add: untrusted, for: 1h}
  # Strangers also write to your own systems:
  # - {tools: ["mail__read*", "tickets__get*"], add: untrusted, for: 1h}

rules:
  # Even a read is a way out, since a URL or a search can carry data.
  - name: exfiltration
    tools: ["*"]
    when: tool.open_world && "private" in labels && "untrusted" in labels
    effect: approve
    mode: tighten
    reason: This caller has read private data and untrusted content, and this call could send data out.
    owner_may_approve: true # the agent may have been misled; its person has not

  # A read of a resource cannot be held.
  - name: exfiltration-by-uri
    resources: ["http://*", "https://*"]
    when: '"private" in labels && "untrusted" in labels'
    effect: deny
    mode: tighten

tests:
  - {tool: crm__get_customer, open_world: false, expect: allow, expect_labels: [private]}
  - {tool: web__fetch, read_only: true, labels: [private], expect: allow, expect_labels: [untrusted]}
  - {name: private data alone, tool: mail__send, labels: [private], expect: allow}
  - {name: untrusted content alone, tool: mail__send, labels: [untrusted], expect: allow}
  - {name: both, tool: mail__send, labels: [private, untrusted], expect: approve, rule: exfiltration}
  - {name: no way out, tool: crm__add_note, open_world: false, labels: [private, untrusted], expect: allow}
  - {resource: "https://example.com/?q=1", labels: [private, untrusted], expect: deny}
