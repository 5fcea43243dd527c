"""The backbone networks and their layers."""
