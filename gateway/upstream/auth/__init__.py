"""What the gateway shows an upstream to be let in."""
