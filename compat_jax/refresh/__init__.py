"""Hot refresh: re-embedding a gallery while it is searched."""
