"""Inspects, masks, cuts or blocks a call's arguments and what comes back."""
