"""The content filters, one in each file. app.py puts them in order."""
