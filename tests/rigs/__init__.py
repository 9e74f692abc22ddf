"""What the tests run the product in."""
