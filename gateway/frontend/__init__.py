"""What clients talk to: HTTP in, calls out."""
