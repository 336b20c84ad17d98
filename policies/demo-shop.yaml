# For the demo shop: small refunds pass, large ones wait for a person, huge ones never run.
# Refunds have a daily budget, and no card number reaches a model.
# Test it with: mcp-gateway policy test policies/demo-shop.yaml

rules:
  - name: huge-refunds
    tools: [shop__refund]
    when: args.amount > 1000
    effect: deny
    reason: Refunds over 1,000 go through the finance team's own process.

  - name: large-refunds
    tools: [shop__refund]
    when: args.amount > 100
    effect: approve
    reason: Refunds over 100 need a second look.
    owner_may_approve: true # the demo has one person, who must be able to approve their own client's calls
    # After five approvals in a row, this caller's refunds of up to 200 pass unheld.
    earn_trust: {after: 5, when: args.amount <= 200, expire: 30d}

rate_limits:
  - {tools: [shop__refund], calls: 100, per: 1m}

budgets:
  - {name: refunds, tools: [shop__refund], cost: args.amount, limit: 2000, per: 1d, by: owner, over: approve, owner_may_approve: true}

guards:
  - {name: no-cards, tools: ["*"], check: [results], find: [secrets, card], action: mask}

tests:
  - {tool: shop__list_products, expect: allow}
  - {tool: shop__refund, args: {amount: 100}, expect: allow}
  - {tool: shop__refund, args: {amount: 100.01}, expect: approve, rule: large-refunds}
  - {tool: shop__refund, args: {amount: 5000}, expect: deny}
  - {name: an amount as text fails closed, tool: shop__refund, args: {amount: "5"}, expect: deny}
  - {tool: shop__refund, args: {amount: 50}, used: {refunds: 1990}, expect: approve, rule: refunds}
  - {tool: shop__get_customer, result: "Paid by 4111 1111 1111 1111", expect: allow, expect_result: "Paid by [redacted:card]"}
