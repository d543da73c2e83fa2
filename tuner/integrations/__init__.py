"""Running inside serving engines."""
