"""Self-contained HTML pages: the training report, and the grid of search results."""
