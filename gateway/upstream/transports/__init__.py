"""The ways to move JSON-RPC messages to a server and back. They know nothing of calls or callers."""
