"""The work of the commands that do more than call one route."""
