"""Prefixes shared through a folder or a server."""
