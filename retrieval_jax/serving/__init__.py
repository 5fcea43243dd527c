"""The HTTP API of a gallery, and its web page."""
