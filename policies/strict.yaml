# Every call that is not read-only waits for a person, and an agent's own user cannot be that person.
# Destructive calls need two people.

rules:
  - name: allow-reads
    tools: ["*"]
    when: tool.read_only
    effect: allow

  - name: two-for-destructive
    tools: ["*"]
    when: tool.destructive
    effect: approve
    reason: This tool may change or delete something for good.
    quorum: 2
    owner_may_approve: false

  - name: one-for-changes
    tools: ["*"]
    effect: approve
    reason: This tool makes a change.
    owner_may_approve: false

  - name: allow-context
    resources: ["*"]
    prompts: ["*"]
    effect: allow

rate_limits:
  - {tools: ["*"], calls: 300, per: 1m}

tests:
  - {tool: files__read_text_file, read_only: true, expect: allow}
  - {tool: tracker__add_comment, destructive: false, expect: approve, rule: one-for-changes}
  - {name: no annotations, tool: db__drop_table, expect: approve, rule: two-for-destructive}
  - {name: nobody to hold it for, tool: db__drop_table, principal: anonymous, expect: deny}
