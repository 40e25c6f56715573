"""The collectives: each validates its arguments, chooses a configuration and launches."""
