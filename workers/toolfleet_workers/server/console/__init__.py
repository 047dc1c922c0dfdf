"""The pages for people. They are rendered on the server, and run no script."""
