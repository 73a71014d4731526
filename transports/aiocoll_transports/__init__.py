"""How bytes move between ranks. Internal to aiocoll: nothing here is public."""
