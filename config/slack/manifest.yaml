# The manifest of the gateway's Slack app, for "Create New App" at https://api.slack.com/apps
# It is for Socket Mode. docs/slack.md has the steps, and the three changes for signed requests.

display_information:
  name: MCP Gateway
  description: Approve or deny what agents ask to do.

features:
  app_home:
    messages_tab_enabled: true # where a person's own confirmations arrive
    messages_tab_read_only_enabled: false
  bot_user:
    display_name: mcp-gateway
  slash_commands:
    - command: /mcp-gateway
      description: Link your Slack account to the gateway
      usage_hint: link CODE
      # url: https://mcp.example.com/slack/interactions

oauth_config:
  scopes:
    bot:
      - chat:write
      - commands
      # For `mcp-gateway check` to look at the channels.
      - channels:read
      - groups:read
      # To find out whether a message arrived when Slack's answer did not, so that it is not posted twice.
      - channels:history
      - groups:history
      - im:history
      - im:write

settings:
  socket_mode_enabled: true
  interactivity:
    is_enabled: true
    # request_url: https://mcp.example.com/slack/interactions
