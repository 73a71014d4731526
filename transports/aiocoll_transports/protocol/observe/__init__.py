"""How calls are recorded, traced and named."""
