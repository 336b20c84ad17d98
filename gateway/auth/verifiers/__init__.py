"""One verifier for each kind of credential. The authenticator has the list."""
