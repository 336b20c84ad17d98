"""One durable event for each `tools/call`."""
