# The first rule that matches decides, and a call that none matches is allowed.
# After a change: mcp-gateway policy test

rules:
  - name: own-memory
    tools: ["memory__*"]
    effect: allow

  - name: hold-destructive
    tools: ["*"]
    when: tool.destructive # by the server's own annotations; a tool with none counts as destructive
    effect: approve
    reason: This tool may change or delete something for good.
    # Someone other than its person must approve a personal agent's call.
    # If you work alone, write `effect: confirm`, and your agents ask you.

# To keep keys and card numbers from the model, change `flag` to `mask`.
# To see what it would have masked: mcp-gateway activity --guard secrets
guards:
  - {name: secrets, tools: ["*"], resources: ["*"], find: [secrets, card], action: flag}

tests:
  - {tool: any__lookup, read_only: true, expect: allow}
  - {tool: any__delete, expect: approve}
