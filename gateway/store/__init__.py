"""Durable state behind one small contract, so that each feature is written once."""
