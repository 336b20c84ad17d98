"""Two small stdio servers to try the gateway with, one for each protocol era."""
