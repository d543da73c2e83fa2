"""The compiler's front end: operators that users declare."""
