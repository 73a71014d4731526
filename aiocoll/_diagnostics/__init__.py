"""What a context reports about itself."""
