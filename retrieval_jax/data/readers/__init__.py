"""One `Source` implementation for each storage format. `data.sources` selects among them."""
