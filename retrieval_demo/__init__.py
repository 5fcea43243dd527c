"""An end-to-end demo that needs no download."""
