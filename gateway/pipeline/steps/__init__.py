"""The steps of a `tools/call`, one in each file. app.py puts them in order."""
