"""The two views of MoCo v3. The host samples all random values; a device may apply the colors."""
