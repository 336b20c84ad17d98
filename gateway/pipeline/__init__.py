"""What happens to a call between a frontend and an upstream."""
