"""Where weights live: plan the memory, and stream what does not fit. Nothing here knows a model family."""
