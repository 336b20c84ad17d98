"""Server-rendered pages at `/console`, on top of the REST API's own routes."""
