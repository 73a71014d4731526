"""From an address to an authenticated socket: listening, dialling, and making links of the result."""
