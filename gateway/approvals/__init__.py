"""Holds a call for a person's decision, and then runs it exactly as approved, once."""
