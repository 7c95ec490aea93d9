"""Issuer: exchanges a user's OIDC token for a session, so that no agent service holds the signing key."""
