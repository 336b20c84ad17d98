"""Which connection takes a call, and in which gateway process."""
