"""Device code: imports `nki` and its siblings here, and nothing else of the workbench."""
