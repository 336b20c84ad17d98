"""What the gateway offers: the upstreams' lists merged, its own tools, and what a name leads to."""
