"""Self-supervised objectives: their heads and losses."""
