"""Distribute a dataset as static files (`pack`), and download it again (`fetch`)."""
