"""Toolsets that list two tools in place of all: one to search for the others, and one to call them."""
