"""From the arguments of each call to its plan: all checks, the signature, and the coroutine to run."""
