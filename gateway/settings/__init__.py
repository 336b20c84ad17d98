"""The configuration file: its types, its loader and its generated schema."""
