"""The REST API as typed functions, which HTTP, the console, the command line and tools all call."""
