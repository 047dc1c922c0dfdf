"""Running the application's code: the tool loop, its threads, and hooks under their timeouts."""
