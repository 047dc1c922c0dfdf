"""What a worker tells the outside world. None of it holds arguments or results."""
