"""The target's stored answers, and statistics over them."""
