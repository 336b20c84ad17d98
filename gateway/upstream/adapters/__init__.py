"""One connection to a server, and the translation between its era and a call."""
