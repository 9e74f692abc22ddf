"""Who holds each device. It merges what any sources report, and names none of them."""
