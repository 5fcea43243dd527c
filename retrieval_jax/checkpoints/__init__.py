"""The checkpoint format, and all I/O through Orbax."""
