# Only tools annotated as read-only can be seen or called. Resources and prompts pass.

rules:
  - name: allow-reading-tools
    tools: ["*"]
    when: tool.read_only
    effect: allow

  - name: deny-other-tools
    tools: ["*"]
    effect: deny
    reason: This gateway is read-only.

  - name: allow-resources-and-prompts
    resources: ["*"]
    prompts: ["*"]
    effect: allow

tests:
  - {tool: files__read_text_file, read_only: true, expect: allow}
  - {tool: tracker__add_comment, destructive: false, expect: deny}
  - {name: no annotations, tool: db__query, expect: deny}
  - {prompt: docs__summarize, expect: allow}
