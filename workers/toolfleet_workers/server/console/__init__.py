"""The pages for people. They are rendered on the server, and work without their script."""
