"""The HTTP site, and what all of its routes have in common."""
