"""Who holds each device, decided by pure functions from one cycle's evidence."""
