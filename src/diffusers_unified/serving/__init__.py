"""An OpenAI-compatible server. Requests are read in a thread for HTTP, and computed by the `Scheduler`."""
