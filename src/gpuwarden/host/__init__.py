"""The node itself: its files, and ours."""
