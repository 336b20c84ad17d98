"""The running process: its socket, its shutdown and its reloads."""
