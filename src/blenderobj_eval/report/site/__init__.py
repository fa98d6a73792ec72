"""The report's HTML page, with its viewer data and preview videos."""
