"""The gallery's database: its schema, transactions, both backends, and all migrations."""
