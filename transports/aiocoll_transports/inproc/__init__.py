"""The link between ranks on one event loop."""
