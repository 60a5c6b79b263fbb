"""Turn the arguments of a call into a job, and advance jobs in shared passes. Nothing here knows a model family."""
