"""What the gateway tells monitoring systems: metrics, traces, and events on standard output."""
