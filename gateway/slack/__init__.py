"""The Slack app: a message for each held call, and votes from the people who have linked their accounts."""
