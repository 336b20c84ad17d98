"""Each feature's wiring: it builds the feature's parts, and returns what they add to the gateway."""
