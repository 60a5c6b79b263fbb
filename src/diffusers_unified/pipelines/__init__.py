"""The public pipelines, their families, and how they are opened and saved."""
