"""The order of calls, and how messages find them."""
