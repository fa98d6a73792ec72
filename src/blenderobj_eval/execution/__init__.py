"""Run tasks in this process, in worker processes or on Ray, and cache their results."""
