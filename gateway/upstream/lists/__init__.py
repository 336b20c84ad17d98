"""An upstream's tools, prompts and resources: fetched, checked, named and cached."""
