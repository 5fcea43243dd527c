"""Image sources, decoding, and the input pipelines that turn a source into uint8 batches."""
