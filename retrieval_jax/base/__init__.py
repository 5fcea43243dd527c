"""The lowest layer: errors, paths, file formats, locks and devices."""
