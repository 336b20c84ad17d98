"""What the gateway's own HTTP requests have in common, whoever they go to."""
