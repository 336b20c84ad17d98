"""The engine that keeps everything in the memory of a Redis server."""
