# Prometheus rules. They expect the scrape job to be called mcp-gateway; see docs/monitoring.md.
# `namespace` keeps several installations apart. With several, also give `absent` the namespace that matters.
groups:
  - name: mcp-gateway
    rules:
      - alert: McpGatewayDown
        expr: max by (namespace) (up{job="mcp-gateway"}) == 0 or absent(up{job="mcp-gateway"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica of the gateway can be scraped"
          description: Look at its pods or processes. If they run, the scraper's token may be wrong.

      - alert: McpGatewayNotReady
        expr: mcp_gateway_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read or write the store"
          description: Requests that need a key or a session get 503. The gateway recovers by itself when the store is back.

      - alert: McpGatewayStoreLostWrites
        expr: sum by (namespace) (increase(mcp_gateway_store_rollbacks_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "The store came back older than it was"
          description: Held calls have been voided. Check the latest changes to keys, handlers and memories.

      - alert: McpGatewayReloadFailed
        expr: mcp_gateway_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has refused its configuration, and may not start with it"
          description: The earlier configuration is still in force. The log line `reload failed` has the cause.

      - alert: McpGatewayUpstreamDown
        expr: max by (namespace, upstream) (mcp_gateway_upstream_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No replica reaches {{ $labels.upstream }}"
          description: Its page in the console has the last error.

      # A call that the store's outage stops has this outcome too.
      - alert: McpGatewayUpstreamFailing
        expr: >-
          sum by (namespace, upstream) (rate(mcp_gateway_tool_calls_total{outcome="upstream_error", upstream!=""}[10m]))
          / sum by (namespace, upstream) (rate(mcp_gateway_tool_calls_total[10m])) > 0.1
          unless on (namespace) min_over_time(mcp_gateway_ready[10m]) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the calls to {{ $labels.upstream }} fail"
          description: Filter the activity by that upstream and by failures, to see the errors.

      - alert: McpGatewayUpstreamFull
        expr: sum by (namespace, upstream) (increase(mcp_gateway_upstream_refusals_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} refuses calls at max_sessions"
          description: Raise its max_sessions, or let callers share a session.

      - alert: McpGatewayApprovalsWaiting
        expr: max by (namespace) (mcp_gateway_pending_decisions) > 10
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Over ten calls have been waiting for a person"
          description: Remind the approvers, or look for a rule that holds too much.

      - alert: McpGatewayToolsChanged
        expr: max by (namespace) (mcp_gateway_pending_tool_changes) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A server has changed a tool, and no admin has accepted that"
          description: Review it with `mcp-gateway tools changes`.

      - alert: McpGatewayWebhooksBehind
        expr: max by (namespace) (mcp_gateway_webhook_backlog) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 100 webhooks are waiting to be delivered"
          description: Run `mcp-gateway triggers list` to see which handler fails.

      - alert: McpGatewayWebhooksGivenUp
        expr: >-
          max by (namespace) (mcp_gateway_webhook_dead_letters)
          > min_over_time(max by (namespace) (mcp_gateway_webhook_dead_letters)[1h:1m])
        labels: {severity: warning}
        annotations:
          summary: "A webhook has failed on every attempt"
          description: Mend its handler, and deliver the trigger again.

      - alert: McpGatewaySlackBehind
        expr: max by (namespace) (mcp_gateway_slack_backlog) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Messages are not reaching Slack"
          description: Run `mcp-gateway check`. Approvers can still decide in the console.
