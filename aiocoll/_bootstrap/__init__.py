"""How ranks meet through a store, and how newcomers join them."""
