"""All compatibility with galleries of earlier versions.

They are read without being modified, and migrated by their first write transaction.
"""
