"""The protocol that every link carries."""
