"""Ranks texts for a query, by BM25 and by embeddings. It knows nothing of what they are."""
