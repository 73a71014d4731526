"""The link over a TCP connection."""
