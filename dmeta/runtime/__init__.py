"""Run algorithms: islands, the driver and checkpoints. Nothing here depends on a particular algorithm."""

from dmeta.storage import ask_tell_v1

ask_tell_v1.register_modules()
