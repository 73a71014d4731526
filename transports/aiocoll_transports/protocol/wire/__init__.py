"""Frames, links, and the channel to each peer."""
