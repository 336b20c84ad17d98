"""The engine for replicas. Its library is the extra `postgres`."""
