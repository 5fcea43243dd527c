"""The SQL of `Transaction`, with one base class for each group of tables."""
