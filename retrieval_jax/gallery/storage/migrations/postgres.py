"""Migrates a gallery in PostgreSQL, where new tables need privileges."""

import psycopg
from psycopg import sql

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import GALLERY
from retrieval_jax.gallery.storage.migrations.legacy import (
    TABLES_ADDED_IN_VERSION_4,
    LegacyTransaction,
)
from retrieval_jax.gallery.storage.transaction import Transaction

# The role is NULL for PUBLIC. A table without an access control list has its owner's defaults.
_ITEM_PRIVILEGES_QUERY = """
SELECT rolname, privilege_type
FROM pg_class
CROSS JOIN aclexplode(coalesce(relacl, acldefault('r', relowner)))
LEFT JOIN pg_roles ON pg_roles.oid = grantee
WHERE pg_class.oid = 'items'::regclass
"""


def migrate_postgres_gallery(
    legacy_transaction: LegacyTransaction, connection: psycopg.Connection, gallery_name: str
) -> Transaction:
    """Migrates the gallery, and gives every role its privileges on `items` on the new tables too.

    Raises:
      UserError: the session's role may not create tables in the gallery's schema.
    """
    try:
        transaction = legacy_transaction.migrate_gallery()
    except psycopg.errors.InsufficientPrivilege:
        raise UserError(
            f"The role {connection.info.user} has no CREATE privilege on the schema of "
            f"{gallery_name}, so it cannot migrate the gallery to version {GALLERY.version}; run "
            "reindex once as the schema's owner."
        ) from None
    tables = sql.SQL(", ").join(map(sql.Identifier, TABLES_ADDED_IN_VERSION_4))
    for role, privilege in connection.execute(_ITEM_PRIVILEGES_QUERY).fetchall():
        grantee = sql.Identifier(role) if role else sql.SQL("PUBLIC")
        statement = sql.SQL("GRANT {} ON {} TO {}").format(sql.SQL(privilege), tables, grantee)
        connection.execute(statement)
    return transaction
