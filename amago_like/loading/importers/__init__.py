"""Data from elsewhere, and tools for stored data."""
