"""Taking claimed steps on the tool loop. Every handler is entered through `Attempt.enter`."""
