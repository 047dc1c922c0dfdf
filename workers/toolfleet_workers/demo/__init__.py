"""A support shop, and a scripted model that uses it well and badly."""
