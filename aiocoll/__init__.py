"""Collective communications for asyncio."""
