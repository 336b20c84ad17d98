"""Serves the revisions that have sessions."""
