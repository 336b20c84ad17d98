"""Memory that follows a user across sessions and agents."""
