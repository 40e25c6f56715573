"""The emulator backend: ranks are fibers under a seeded, hostile scheduler."""
