"""Judges calls by the rules in policy files."""
