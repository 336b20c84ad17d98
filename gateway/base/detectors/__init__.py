"""What secrets and personal numbers look like, for guards and for the masking of logs and events."""
