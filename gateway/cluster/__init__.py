"""Lets the processes that share a store reach what lives in only one of them."""
