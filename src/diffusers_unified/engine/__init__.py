"""Turn the arguments of a call into a job."""
