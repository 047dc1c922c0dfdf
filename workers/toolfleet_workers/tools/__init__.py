"""What a fleet's author writes against: tools, their options, limits and the handler's context."""
