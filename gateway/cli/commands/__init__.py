"""Each command's name, options and help. Its work is imported only when it runs."""
