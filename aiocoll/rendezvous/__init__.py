"""How ranks find each other: through a store of keys and values that all of them can reach."""
