"""The data path, in C, and the reactor that runs it on an event loop. `engine.h` is the place to start."""
