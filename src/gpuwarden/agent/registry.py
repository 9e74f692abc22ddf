"""Names every integration. No other module does."""
