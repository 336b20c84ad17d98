# Reads and additive changes pass; destructive calls wait for a person.
# It goes by each tool's annotations, so use it for servers that you trust to be honest about them.
# A tool with no annotations counts as destructive. Put your own rules in a file before this one.

rules:
  - name: own-memory
    tools: ["memory__*"]
    effect: allow

  - name: hold-destructive
    tools: ["*"]
    when: tool.destructive
    effect: approve
    reason: This tool may change or delete something for good.

  - name: allow-the-rest
    tools: ["*"]
    resources: ["*"]
    prompts: ["*"]
    effect: allow

tests:
  - {tool: files__read_text_file, read_only: true, expect: allow}
  - {tool: tracker__add_comment, destructive: false, expect: allow}
  - {name: no annotations, tool: db__drop_table, expect: approve}
  - {tool: memory__update, expect: allow}
  - {resource: "file:///docs/readme.md", expect: allow}
