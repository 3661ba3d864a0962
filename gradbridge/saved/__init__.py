"""Reports as JSON: writing, reading and the schema."""
