"""The definitions that were last accepted of each upstream, and the changes to them."""
