"""People's own accounts at upstreams: how they are connected, kept, refreshed and removed."""
